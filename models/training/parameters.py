"""Trainable weights, under their checkpoint names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eyrie.models.backends.interface import Linear
from eyrie.models.loading.weights import Weights
from eyrie.models.sharding import Size, Split

_FROZEN = "lm_head"


@dataclass(frozen=True)
class TrainableWeights(Weights):
    """`tensors` are starting values, and missing ones are initialised. The LM head is frozen."""

    parameters: list[nn.Parameter] = field(default_factory=list)
    trainable: dict[str, Tensor] = field(default_factory=dict)  # views that follow the parameters

    def vector(self, name: str, hidden_size: int) -> Tensor:
        return self._make_parameter({name: torch.ones(hidden_size)})

    def linear(
        self,
        in_features: Size,
        out_features_by_module: Mapping[str, Size],
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        if _FROZEN in out_features_by_module:
            return _in_float32(super().linear(in_features, out_features_by_module, bias, order))
        assert order is None
        num_inputs = Split.of(in_features).total
        parts = [(name, Split.of(out).total) for name, out in out_features_by_module.items()]
        weight = self._make_parameter(
            {f"{n}.weight": torch.randn(out, num_inputs) * 0.02 for n, out in parts}
        )
        biases = (
            self._make_parameter({f"{n}.bias": torch.zeros(out) for n, out in parts})
            if bias
            else None
        )
        return _in_float32(partial(F.linear, weight=weight, bias=biases))

    def _make_parameter(self, fresh: Mapping[str, Tensor]) -> nn.Parameter:
        """One parameter for all the named tensors."""
        parts = [
            self.stored(n, *tensor.shape) if n in self else tensor for n, tensor in fresh.items()
        ]
        parameter = nn.Parameter(torch.cat([self.device_config.put(part) for part in parts]))
        self.parameters.append(parameter)
        views = parameter.detach().split([len(part) for part in parts])
        self.trainable.update(zip((self.prefix + name for name in fresh), views, strict=True))
        return parameter


def _in_float32(linear: Linear) -> Linear:
    """Under autocast, this keeps the residual stream, the norms and the loss in float32."""
    return lambda hidden: linear(hidden).float()
