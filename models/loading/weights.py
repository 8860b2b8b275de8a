"""Loads the parts of a layer from a checkpoint's named tensors, and checks each one's shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eyrie.models.backends.interface import Backend, Kernel, Linear
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.linear_method import LinearMethod, LinearWeight, fuse, read_floats
from eyrie.models.sharding import UNSHARDED, Sharding, Size, Split


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, Tensor]
    backend: Backend
    linear_method: LinearMethod = field(default_factory=LinearMethod)
    prefix: str = ""
    sharding: Sharding = UNSHARDED

    @property
    def device_config(self) -> DeviceConfig:
        return self.backend.device_config

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise CheckpointError(f"the checkpoint has no tensor {self.prefix}{name}")
        return self.tensors[self.prefix + name]

    def stored(self, name: str, *shape: int) -> Tensor:
        """The tensor in the type that the checkpoint stores it in."""
        tensor = self[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{self.prefix}{name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def skip(self) -> None:
        """Tell a dry run that a real one reads the tensors under this prefix, and check none."""
        for name in self.tensors:
            if name.startswith(self.prefix):
                _ = self.tensors[name]

    def vector(self, name: str, size: int) -> Tensor:
        return self.device_config.put(self.stored(name, size))

    def float32(self, name: str, size: Size, *other_sizes: int) -> Tensor:
        """On the device, and in float32 whatever the precision of the activations."""
        rows = Split.of(size)
        stored = read_floats(self, name, rows.total, *other_sizes)
        return rows.take(stored).to(self.device_config.device, torch.float32)

    def linear(
        self,
        in_features: Size,
        out_features_by_module: Mapping[str, Size],
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        """One fused layer for all the named modules. `order` picks and orders its outputs.

        With a `Split` of the outputs, `order` counts only this shard's. With one of the inputs, the
        result is partial, and the caller must pass it to `Sharding.sum`.
        """
        weight = self.load_linear(in_features, out_features_by_module, bias, order)
        return self.linear_method.build(weight, self.backend)

    def load_linear(
        self,
        in_features: Size,
        out_features_by_module: Mapping[str, Size],
        bias: bool,
        order: Tensor | None,
    ) -> LinearWeight:
        method, modules = self.linear_method, out_features_by_module.items()
        fused = fuse([method.load(self.under(n), in_features, out, bias) for n, out in modules])
        return fused if order is None else fused.select_outputs(order)

    def unrounded(self) -> Self:
        """For matrices that `--quantization` must leave as they are."""
        return replace(self, linear_method=replace(self.linear_method, may_quantize=False))

    def router(self, in_features: int, name: str, num_experts: int) -> Linear:
        """It is never quantised at load: it is small, and rounding would change its choices."""
        return self.unrounded().linear(in_features, {name: num_experts})

    def float32_router(self, in_features: int, name: str, num_experts: int) -> Linear:
        """For scores so close that rounding them to 16 bits would make ties."""
        if self.device_config.dtype == torch.float32:
            return self.router(in_features, name, num_experts)
        weight = self.float32(f"{name}.weight", num_experts, in_features)
        return lambda hidden: F.linear(hidden.float(), weight)

    def load_vision_tower(self, module: nn.Module) -> None:
        """Load a transformers module, which may have been built on the meta device."""
        for name, part in list(module.named_modules()):
            if name and type(part) is nn.Linear:
                shape = part.in_features, {name: part.out_features}
                module.set_submodule(name, Kernel(self.linear(*shape, part.bias is not None)))
        self.backend.patch_vision_tower(module)
        state = {
            name: self.device_config.put(read_floats(self, name, *tensor.shape))
            for name, tensor in module.state_dict().items()
        }
        module.load_state_dict(state, assign=True)
        # Rotary tables are in no checkpoint. Their modules compute them when they are built.
        for name, part in list(module.named_modules()):
            if part._non_persistent_buffers_set:
                module.set_submodule(name, type(part)(part.config).to(self.device_config.device))
        module.eval().requires_grad_(False)
