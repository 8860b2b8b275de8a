"""A decoder's architecture as plain data, so that the stages need not import transformers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Protocol, Self

from torch import Tensor

from eyrie.models.attention import ForwardContext
from eyrie.models.backends.interface import DenseLayer, Linear
from eyrie.models.kv_cache import KVCacheSpec
from eyrie.models.loading.tensor_files import Renames
from eyrie.models.loading.weights import Weights

Mlp = Callable[[Tensor], Tensor]  # a shard's gives a partial result, which its layer sums


@dataclass(frozen=True)
class TensorNames:
    """Where a decoder's tensors are, under the names of transformers' modules."""

    body: str = "model"  # holds embed_tokens, layers and norm
    head: str = "lm_head"
    is_tied: bool = False  # the head and the embedding table stand in for each other
    renames: Renames = ()  # for files that use other names
    zero_centred: str | None = None  # matches the norms' scales that are stored less one

    @property
    def embeddings(self) -> str:
        return f"{self.body}.embed_tokens"

    @property
    def per_layer_embeddings(self) -> str:
        return f"{self.body}.embed_tokens_per_layer"

    @property
    def final_norm(self) -> str:
        return f"{self.body}.norm"


class Mixer(Protocol):
    """The part of a layer that mixes information between tokens, such as attention."""

    # The output projection. The layer applies it to the result of `mix`, and sums over the shards.
    out: Linear

    def mix(self, hidden: Tensor, context: ForwardContext) -> Tensor: ...


class MixerSpec(Protocol):
    @property
    def cache(self) -> KVCacheSpec: ...

    def num_weights(self, hidden_size: int) -> int: ...

    def load(
        self, layer: Weights, decoder: "DecoderSpec", number: int, input_size: int
    ) -> Mixer: ...


class MlpSpec(Protocol):
    @property
    def active_size(self) -> int:
        """The intermediate size that one token passes through, over all of its experts."""

    @property
    def total_size(self) -> int:
        """The intermediate size of all the experts together."""

    def load(self, layer: Weights, hidden_size: int) -> Mlp: ...


class Layer(Protocol):
    number: int

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor: ...

    def as_dense(self) -> DenseLayer | None: ...


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: MlpSpec
    has_input_norm: bool = True
    layer_class: Callable[[Weights, "DecoderSpec", int], Layer] | None = None  # or `DecoderLayer`


@dataclass(frozen=True)
class MtpSpec:
    """The modules for multi-token prediction that a target's checkpoint may have."""

    layers: tuple[LayerSpec, ...]  # one in each module
    body: str  # holds their tensors
    has_chain_norm: bool  # one norm for every module's output
    is_hidden_first: bool  # in a module's input, before the embedding


@dataclass(frozen=True)
class MtpHeadSpec:
    """One layer for multi-token prediction that a checkpoint may have, which makes every draft."""

    layer: LayerSpec
    body: str  # the prefix of its tensors


@dataclass(frozen=True)
class PerLayerInputSpec:
    """An input that each layer gets beside the hidden states. The first stage computes them all."""

    size: int
    vocab_size: int
    image_token_id: int  # the row of the table that an image's positions take


def _every_layer(number: int) -> bool:
    return True


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    max_positions: int
    layers: tuple[LayerSpec, ...]
    names: TensorNames = TensorNames()
    has_embedding_norm: bool = False  # for tokens' embeddings, and not for images'
    embedding_scale: float = 1.0  # likewise
    per_layer_inputs: PerLayerInputSpec | None = None
    bos_token_id: int | None = None  # if the model needs it, whether or not its tokenizer adds it
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    unpadded_vocab_size: int | None = None  # the tokens from here on are never sampled
    mtp: MtpSpec | MtpHeadSpec | None = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def caches(self) -> list[KVCacheSpec]:
        return [layer.mixer.cache for layer in self.layers]

    @property
    def kv_size_per_token(self) -> int:
        """The number of elements that all the layers together cache for each token."""
        return sum(cache.size_per_token for cache in self.caches)

    @property
    def last_cut(self) -> int | None:
        """The last layer that may begin a stage, if later layers read its KV."""
        return min((c.source for c in self.caches if c.source is not None), default=None)

    @property
    def layer_costs(self) -> list[int]:
        """The multiply-adds for one token in each layer. The last includes the LM head's."""
        return self._count_weights(attrgetter("active_size"))

    @property
    def layer_sizes(self) -> list[int]:
        """The weights in each layer. The last includes the LM head's."""
        return self._count_weights(attrgetter("total_size"))

    def with_layers(self, where: Callable[[int], bool] = _every_layer, **changes: Any) -> Self:
        """A copy with changes to the `LayerSpec` of the layers whose numbers `where` accepts."""
        return self._with_each(where, lambda layer: replace(layer, **changes))

    def with_attention(self, where: Callable[[int], bool] = _every_layer, **changes: Any) -> Self:
        """A copy with changes to the `AttentionSpec` of those layers."""
        return self._with_each(where, lambda old: replace(old, mixer=replace(old.mixer, **changes)))

    def with_rope(self, where: Callable[[int], bool] = _every_layer, **changes: Any) -> Self:
        """A copy with changes to the `RopeSpec` of those layers."""

        def change(old: Any) -> Any:
            return replace(old, mixer=replace(old.mixer, rope=replace(old.mixer.rope, **changes)))

        return self._with_each(where, change)

    def _count_weights(self, mlp_size: Callable[[MlpSpec], int]) -> list[int]:
        size = self.hidden_size
        counts = [
            each.mixer.num_weights(size) + 3 * size * mlp_size(each.mlp) for each in self.layers
        ]
        counts[-1] += size * self.vocab_size
        return counts

    def _with_each(self, where: Callable[[int], bool], change: Callable[[Any], LayerSpec]) -> Self:
        layers = (change(old) if where(number) else old for number, old in enumerate(self.layers))
        return replace(self, layers=tuple(layers))
