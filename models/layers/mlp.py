"""The gated MLP (SwiGLU or GeGLU)."""

from dataclasses import dataclass

from torch import Tensor

from eyrie.models.backends.interface import Activation
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import Mlp


@dataclass(frozen=True)
class DenseMlpSpec:
    active_size: int
    bias: bool = False
    name: str = "mlp"

    @property
    def total_size(self) -> int:
        return self.active_size

    def load(self, layer: Weights, hidden_size: int) -> Mlp:
        return GatedMlp(layer.under(self.name), hidden_size, self.active_size, self.bias)


class GatedMlp:
    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        size: int,
        bias: bool,
        activation: Activation | None = None,
    ) -> None:
        """The activation is SiLU by default."""
        own = weights.sharding.features(size)
        self.gate_up = weights.linear(hidden_size, {"gate_proj": own, "up_proj": own}, bias)
        self.down = weights.linear(own, {"down_proj": hidden_size}, bias)
        self._activation = activation or weights.backend.silu_and_mul

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.down(self._activation(self.gate_up(hidden)))
