"""The gated MLP."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from eyrie.models.backends import triton as kernels
from eyrie.models.backends.cpu import elementwise as native
from eyrie.models.backends.reference.linear import Linear
from eyrie.models.device import DeviceConfig
from eyrie.models.loading.weights import Weights


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gates, ups = gate_up.chunk(2, -1)
    return F.silu(gates) * ups


class GatedMlp:
    def __init__(self, gate_up: Linear, down: Linear, device_config: DeviceConfig) -> None:
        self.gate_up, self.down = gate_up, down
        self._gate = (
            kernels.silu_and_mul
            if device_config.fuse
            else native.silu_and_mul
            if device_config.is_native
            else silu_and_mul
        )

    def __call__(self, rows: Tensor) -> Tensor:
        return self.down(self._gate(self.gate_up(rows)))


@dataclass(frozen=True)
class DenseMlpSpec:
    active_size: int
    bias: bool = False
    name: str = "mlp"

    def load(self, layer: Weights, width: int) -> GatedMlp:
        weights, inner = layer.under(self.name), self.active_size
        return GatedMlp(
            weights.linear(width, {"gate_proj": inner, "up_proj": inner}, self.bias),
            weights.linear(inner, {"down_proj": width}, self.bias),
            weights.device_config,
        )
