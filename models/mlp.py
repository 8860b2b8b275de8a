"""The gated MLP, alone and as a set of experts. How experts are chosen is a family's business."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models import kernels
from eyrie.models.linear import Linear, make_linear
from eyrie.models.native import rows as native
from eyrie.models.placement import Placement
from eyrie.models.weights import Weights


def gate(gate_up: Tensor) -> Tensor:
    gates, ups = gate_up.chunk(2, -1)
    return F.silu(gates) * ups


class GatedMlp:
    def __init__(self, gate_up: Linear, down: Linear, placement: Placement) -> None:
        self.gate_up, self.down = gate_up, down
        self._gate = (
            kernels.gate if placement.fuse else native.gate if placement.is_native else gate
        )

    def __call__(self, rows: Tensor) -> Tensor:
        return self.down(self._gate(self.gate_up(rows)))


@dataclass(frozen=True)
class DenseSpec:
    active_width: int
    bias: bool = False
    name: str = "mlp"

    def load(self, layer: Weights, width: int) -> GatedMlp:
        weights, inner = layer.under(self.name), self.active_width
        return GatedMlp(
            weights.linear(width, {"gate_proj": inner, "up_proj": inner}, self.bias),
            weights.linear(inner, {"down_proj": width}, self.bias),
            weights.placement,
        )


class Experts:
    """Stored one by one, or stacked. A stack is [experts, out, in] unless `is_transposed`."""

    def __init__(
        self, weights: Weights, count: int, width: int, inner: int, is_transposed: bool = False
    ) -> None:
        def unstack(name: str, out_width: int, in_width: int) -> list[Linear]:
            if is_transposed:
                stack = weights.stored(name, count, in_width, out_width).mT
            else:
                stack = weights.stored(name, count, out_width, in_width)
            return [make_linear(matrix.contiguous(), None, weights.placement) for matrix in stack]

        if "gate_up_proj" in weights:
            parts = unstack("gate_up_proj", 2 * inner, width), unstack("down_proj", width, inner)
            self._experts = [
                GatedMlp(*pair, weights.placement) for pair in zip(*parts, strict=True)
            ]
        else:
            self._experts = [
                DenseSpec(inner, name=str(number)).load(weights, width) for number in range(count)
            ]

    def __call__(self, rows: Tensor, choices: Tensor) -> Tensor:
        """Rows [tokens, k, width], each through the expert that `choices` [tokens, k] names."""
        chosen, order = choices.flatten().sort()
        numbers, counts = chosen.unique_consecutive(return_counts=True)
        shares = rows.flatten(0, 1)[order].split(counts.tolist())
        pairs = zip(numbers.tolist(), shares, strict=True)
        results = torch.cat([self._experts[number](share) for number, share in pairs])
        return torch.empty_like(results).index_copy_(0, order, results).view(rows.shape)
