"""LoRA in plain torch: two matmuls for each update of each run of rows."""

from collections.abc import Sequence
from itertools import accumulate

import torch.nn.functional as F
from torch import Tensor

from eyrie.models.backends.interface import Linear
from eyrie.models.backends.lora import LoraRun, LoraUpdate, LoraUpdates
from eyrie.models.device import DeviceConfig


class ReferenceLora:
    def __init__(self, device_config: DeviceConfig) -> None:
        self._device_config = device_config
        self._runs: list[tuple[int, slice]] = []

    def adapt(self, linear: Linear, bias: Tensor | None, updates: LoraUpdates) -> Linear:
        placed = {lora_id: list(map(self._put, own)) for lora_id, own in updates.items()}
        bias = None if bias is None else self._device_config.put(bias)

        def adapted(hidden: Tensor) -> Tensor:
            result = linear(hidden).contiguous()
            inputs, outputs = hidden.flatten(0, -2), result.flatten(0, -2)
            for lora_id, rows in self._runs:
                for update in placed.get(lora_id, ()):
                    _apply(update, inputs[rows], bias, outputs[rows, update.outputs])
            return result

        return adapted

    def select(self, runs: Sequence[LoraRun]) -> None:
        lora_ids, lengths = zip(*runs, strict=True)
        edges = list(accumulate(lengths[:-1]))
        self._runs = list(zip(lora_ids, map(slice, [0, *edges], [*edges, None]), strict=True))

    def _put(self, update: LoraUpdate) -> LoraUpdate:
        put, device = self._device_config.put, self._device_config.device
        gains = None if update.gains is None else update.gains.to(device)
        return update._replace(a=put(update.a), b=put(update.b), gains=gains)


def _apply(update: LoraUpdate, inputs: Tensor, bias: Tensor | None, outputs: Tensor) -> None:
    outputs.add_(F.linear(F.linear(inputs, update.a), update.b), alpha=update.scale)
    if update.gains is not None:
        own_bias = 0 if bias is None else bias[update.outputs]
        outputs.copy_(update.gains * (outputs - own_bias) + own_bias)
