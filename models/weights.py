"""Turns named tensors into the pieces that layers are made of, checking each one's shape."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from eyrie.models.errors import CheckpointError
from eyrie.models.linear import Linear, make_linear
from eyrie.models.placement import Placement


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, Tensor]
    placement: Placement
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def stored(self, name: str, *shape: int) -> Tensor:
        """The tensor as the checkpoint has it."""
        if name not in self:
            raise CheckpointError(f"the checkpoint has no tensor {self.prefix}{name}")
        tensor = self.tensors[self.prefix + name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{self.prefix}{name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def vector(self, name: str, width: int) -> Tensor:
        return self.placement.put(self.stored(name, width))

    def linear(self, in_width: int, out_widths: Mapping[str, int], bias: bool = False) -> Linear:
        """One product for all the named modules, with their outputs side by side."""
        parts = out_widths.items()
        weight = torch.cat([self.stored(f"{name}.weight", out, in_width) for name, out in parts])
        biases = [self.stored(f"{name}.bias", out) for name, out in parts if bias]
        return make_linear(weight, torch.cat(biases) if bias else None, self.placement)

    def fill(self, module: nn.Module) -> None:
        """Load a library's module, which may have been built on the meta device."""
        state = {
            name: self.placement.put(self.stored(name, *tensor.shape))
            for name, tensor in module.state_dict().items()
        }
        module.load_state_dict(state, assign=True)
        module.eval().requires_grad_(False)
