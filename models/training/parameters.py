"""Weights that can be learnt, under their checkpoint names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eyrie.models.backends.reference.linear import Linear
from eyrie.models.loading.weights import Weights

_FROZEN = "lm_head"


@dataclass(frozen=True)
class LearntWeights(Weights):
    """`tensors` are starting points, and the rest start fresh. Only the head is not learnt."""

    parameters: list[nn.Parameter] = field(default_factory=list)
    learnt: dict[str, Tensor] = field(default_factory=dict)  # views that follow the parameters

    def vector(self, name: str, width: int) -> Tensor:
        return self._learn({name: torch.ones(width)})

    def linear(
        self,
        in_width: int,
        out_widths: Mapping[str, int],
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        if _FROZEN in out_widths:
            return _widened(super().linear(in_width, out_widths, bias, order))
        assert order is None
        parts = out_widths.items()
        weight = self._learn({f"{n}.weight": torch.randn(out, in_width) * 0.02 for n, out in parts})
        biases = self._learn({f"{n}.bias": torch.zeros(out) for n, out in parts}) if bias else None
        return _widened(partial(F.linear, weight=weight, bias=biases))

    def _learn(self, fresh: Mapping[str, Tensor]) -> nn.Parameter:
        """One parameter for all the named tensors."""
        parts = [
            self.stored(n, *tensor.shape) if n in self else tensor for n, tensor in fresh.items()
        ]
        parameter = nn.Parameter(torch.cat([self.placement.put(part) for part in parts]))
        self.parameters.append(parameter)
        views = parameter.detach().split([len(part) for part in parts])
        self.learnt.update(zip((self.prefix + name for name in fresh), views, strict=True))
        return parameter


def _widened(product: Linear) -> Linear:
    """Under autocast, the residual stream, the norms and the loss are to stay in float32."""
    return lambda rows: product(rows).float()
