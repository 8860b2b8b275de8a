"""Turns named tensors into the pieces that layers are made of, checking each one's shape."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from eyrie.models.backends.reference.linear import Linear, make_linear
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, Tensor]
    device_config: DeviceConfig
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise CheckpointError(f"the checkpoint has no tensor {self.prefix}{name}")
        return self.tensors[self.prefix + name]

    def stored(self, name: str, *shape: int) -> Tensor:
        """The tensor as the checkpoint has it."""
        tensor = self[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{self.prefix}{name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def vector(self, name: str, width: int) -> Tensor:
        return self.device_config.put(self.stored(name, width))

    def linear(
        self,
        in_features: int,
        out_features_by_module: Mapping[str, int],
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        """One product for all the named modules, with their outputs side by side, or in `order`."""

        def join(kind: str, *shape: int) -> Tensor:
            parts = [
                self.stored(f"{name}.{kind}", out, *shape)
                for name, out in out_features_by_module.items()
            ]
            return torch.cat(parts) if order is None else torch.cat(parts)[order]

        return make_linear(
            join("weight", in_features), join("bias") if bias else None, self.device_config
        )

    def fill(self, module: nn.Module) -> None:
        """Load a library's module, which may have been built on the meta device."""
        state = {
            name: self.device_config.put(self.stored(name, *tensor.shape))
            for name, tensor in module.state_dict().items()
        }
        module.load_state_dict(state, assign=True)
        # Rotary tables are in no checkpoint. Their modules compute them when they are built.
        for name, part in list(module.named_modules()):
            if part._non_persistent_buffers_set:
                module.set_submodule(name, type(part)(part.config).to(self.device_config.device))
        module.eval().requires_grad_(False)
