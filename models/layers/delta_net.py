"""The gated delta net: a mixer that keeps a matrix for each head, and no keys or values.

Queries, keys and values pass a short causal convolution. Each token then decays the matrix S, and
corrects what S recalls for its key: S += k (strength * (v - k S)). Its output is q S, normed and
gated.
"""

from dataclasses import dataclass

from torch import Tensor

from eyrie.models.attention import ForwardContext
from eyrie.models.backends.interface import DenseDeltaLayer
from eyrie.models.errors import CheckpointError
from eyrie.models.kv_cache import KVCacheSpec
from eyrie.models.layers.decoder_layer import DecoderLayer
from eyrie.models.layers.mlp import GatedMlp
from eyrie.models.layers.norm import RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.recurrence import DeltaNetParams
from eyrie.models.spec import DecoderSpec
from eyrie.models.state_cache import StateShape


@dataclass(frozen=True)
class DeltaNetSpec:
    """A `MixerSpec`."""

    shape: StateShape

    def __post_init__(self) -> None:
        for name, size in self.shape._asdict().items():
            if size < 1:
                raise CheckpointError(f"the linear attention's {name} is {size}")
        if self.shape.num_value_heads % self.shape.num_key_heads:
            raise CheckpointError(
                f"the linear attention's {self.shape.num_value_heads} value heads cannot share "
                f"{self.shape.num_key_heads} key heads"
            )

    @property
    def cache(self) -> KVCacheSpec:
        return KVCacheSpec.recurrent(self.shape)

    def num_weights(self, hidden_size: int) -> int:
        return hidden_size * (self.shape.input_size + 2 * self.shape.value_size)

    def load(
        self, layer: Weights, decoder: DecoderSpec, number: int, input_size: int
    ) -> "DeltaNet":
        return DeltaNet(layer.under("linear_attn"), self.shape, decoder, number, input_size)


class DeltaNet:
    def __init__(
        self,
        weights: Weights,
        shape: StateShape,
        decoder: DecoderSpec,
        number: int,
        input_size: int,
    ) -> None:
        sharding, self._number = weights.sharding, number
        keys = sharding.heads(shape.num_key_heads, shape.key_dim)
        heads = sharding.heads(shape.num_value_heads)
        values = heads.times(shape.value_dim)
        channels = keys + keys + values
        self.qkvz = weights.linear(input_size, {"in_proj_qkv": channels, "in_proj_z": values})
        # Quantised checkpoints leave these two in 16 bits, since an error in a decay compounds.
        self.ba = weights.unrounded().linear(input_size, {"in_proj_b": heads, "in_proj_a": heads})
        kernels = weights.float32("conv1d.weight", channels, 1, shape.kernel_size)
        self.params = DeltaNetParams(
            kernels[:, 0].T.contiguous(),
            weights.float32("A_log", heads).exp(),
            weights.float32("dt_bias", heads),
            weights.float32("norm.weight", shape.value_dim),
            decoder.norm_eps,
        )
        self.out = weights.linear(values, {"out_proj": decoder.hidden_size})

    def mix(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        metadata = context.states[self._number]
        return metadata.delta_net(self._number, self.params, self.qkvz(hidden), self.ba(hidden))


class DeltaNetLayer(DecoderLayer):
    def as_dense_delta(self) -> DenseDeltaLayer | None:
        """The layer's parts for `Backend.fuse_delta_layers`, or None if it has other kinds."""
        match self.input_norm, self.mixer, self._mlp:
            case RMSNorm() as norm, DeltaNet() as net, GatedMlp() as mlp:
                parts = norm.scale, net.qkvz, net.ba, net.params, net.out
                mlp_parts = self._mlp_norm.scale, mlp.gate_up, mlp.down, norm.eps
                return DenseDeltaLayer(self.number, *parts, *mlp_parts)
        return None
