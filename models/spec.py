"""A decoder's dimensions as plain data, so that stages need not import transformers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.tensor_files import Renames
from eyrie.models.loading.weights import Weights

Mlp = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TensorNames:
    """Where a decoder's tensors are, going by the names of transformers' modules."""

    body: str = "model"  # holds embed_tokens, layers and norm
    head: str = "lm_head"
    is_tied: bool = False  # the head and the embedding table stand in for each other
    renames: Renames = ()  # for files that use other names

    @property
    def embeddings(self) -> str:
        return f"{self.body}.embed_tokens"

    @property
    def final_norm(self) -> str:
        return f"{self.body}.norm"


class AttentionRange(NamedTuple):
    """Which earlier tokens a layer attends to. By default, all."""

    window: int | None = None  # only this many, counting the token itself
    block: int | None = None  # only those in the same block of this size


class QueryScaling(NamedTuple):
    """Multiplies the query at position p by 1 + rate * log(1 + (p + offset) // period)."""

    rate: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # head_dim / 2 of them; zeros leave the heads unturned
    scale: float = 1.0
    axes: tuple[int, ...] | None = None  # the `positions.Axis` of each; by default the index
    is_interleaved: bool = False  # a head's pairs are adjacent, and not half a head apart
    query_scaling: QueryScaling | None = None


class MlpSpec(Protocol):
    @property
    def active_size(self) -> int:
        """The inner units that one token passes through."""

    def load(self, layer: Weights, width: int) -> Mlp: ...


@dataclass(frozen=True)
class LayerSpec:
    mlp: MlpSpec
    rotary: RopeSpec
    attention_range: AttentionRange = AttentionRange()  # noqa: RUF009 - a tuple
    qkv_bias: bool = False
    out_bias: bool = False
    head_norm: Literal["learnt", "weightless"] | None = None  # of each query and key head
    has_input_norm: bool = True

    def __post_init__(self) -> None:
        for size in self.attention_range:
            if size is not None and size < 0:
                raise CheckpointError(f"a window or block of attention cannot have {size} tokens")


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    layers: tuple[LayerSpec, ...]
    names: TensorNames = TensorNames()

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def kv_width(self) -> int:
        """Numbers cached for each token, in all the layers."""
        return 2 * self.num_kv_heads * self.head_dim * self.num_layers

    @property
    def layer_costs(self) -> list[int]:
        """The weights that a token is multiplied by in each layer. The last has the head's too."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        costs = [
            self.hidden_size * (attention + 3 * layer.mlp.active_size) for layer in self.layers
        ]
        costs[-1] += self.hidden_size * self.vocab_size
        return costs

    def with_layers(self, where: Callable[[int], bool] = lambda _: True, **changes: Any) -> Self:
        """A copy in which the layers with the chosen numbers are changed."""
        layers = (replace(old, **changes) if where(n) else old for n, old in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def with_rope(self, where: Callable[[int], bool] = lambda _: True, **changes: Any) -> Self:
        """The same for those layers' rotary embeddings."""
        layers = (
            replace(old, rotary=replace(old.rotary, **changes)) if where(n) else old
            for n, old in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))
