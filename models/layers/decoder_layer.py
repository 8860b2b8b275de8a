"""One pre-norm decoder layer. Targets, drafters and drafter training all use it."""

from torch import Tensor

from eyrie.models.attention import ForwardContext
from eyrie.models.backends.interface import DenseLayer
from eyrie.models.layers.attention import Attention
from eyrie.models.layers.gated_attention import GatedAttention
from eyrie.models.layers.mlp import GatedMlp
from eyrie.models.layers.norm import Norm, RMSNorm, identity, scale_of
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec, Layer


def load_layer(weights: Weights, decoder: DecoderSpec, number: int) -> Layer:
    return (decoder.layers[number].layer_class or DecoderLayer)(weights, decoder, number)


class DecoderLayer:
    def __init__(
        self, weights: Weights, decoder: DecoderSpec, number: int, input_size: int | None = None
    ) -> None:
        spec, size, eps = decoder.layers[number], decoder.hidden_size, decoder.norm_eps
        weights = weights.under(f"layers.{number}")
        self.number, self._sharding = number, weights.sharding
        self.input_norm: Norm = (
            RMSNorm(weights, "input_layernorm", size, eps) if spec.has_input_norm else identity
        )
        self.mixer = spec.mixer.load(weights, decoder, number, input_size or size)
        self._mlp_norm = RMSNorm(weights, "post_attention_layernorm", size, eps)
        self._mlp = spec.mlp.load(weights, size)

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        return self.finish(self.mixer.mix(self.input_norm(hidden), context), hidden)

    def finish(self, mixed: Tensor, residual: Tensor) -> Tensor:
        """The output projection and the MLP, which treat each token on its own."""
        projected = self._sharding.sum(self.mixer.out(mixed))
        hidden, normed = self._mlp_norm.add_and_norm(residual, projected)
        return hidden + self._sharding.sum(self._mlp(normed))

    def as_dense(self) -> DenseLayer | None:
        """The layer's parts for `Backend.fuse_layers`, or None if it has parts of other kinds."""
        match self.mixer, self._mlp:
            case (Attention() | GatedAttention()) as attention, GatedMlp() as mlp:
                parts = attention.qkv, attention.head_norms, attention.rope, attention.out
                mlp_parts = self._mlp_norm.scale, mlp.gate_up, mlp.down, self._mlp_norm.eps
                gate = attention.gate if isinstance(attention, GatedAttention) else None
                return DenseLayer(self.number, scale_of(self.input_norm), *parts, *mlp_parts, gate)
        return None
