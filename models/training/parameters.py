"""Weights that are made up on request and can be learnt, under their checkpoint names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eyrie.models.linear import Linear
from eyrie.models.weights import Weights


@dataclass(frozen=True)
class LearntWeights(Weights):
    """A matrix in `tensors` is frozen, a vector there is a starting point; the rest start fresh."""

    parameters: list[nn.Parameter] = field(default_factory=list)
    learnt: dict[str, Tensor] = field(default_factory=dict)  # views that follow the parameters

    def vector(self, name: str, width: int) -> Tensor:
        start = self.stored(name, width) if name in self else torch.ones(width)
        return self._learn(start, {name: width})

    def linear(
        self,
        in_width: int,
        out_widths: Mapping[str, int],
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        parts = {f"{name}.weight": width for name, width in out_widths.items()}
        if all(name in self for name in parts):
            return super().linear(in_width, out_widths, bias, order)
        assert not bias and order is None
        start = torch.randn(sum(parts.values()), in_width) * 0.02
        return partial(F.linear, weight=self._learn(start, parts))

    def _learn(self, start: Tensor, parts: Mapping[str, int]) -> nn.Parameter:
        parameter = nn.Parameter(self.placement.put(start).clone())
        self.parameters.append(parameter)
        views = parameter.detach().split(list(parts.values()))
        self.learnt.update(zip((self.prefix + name for name in parts), views, strict=True))
        return parameter
