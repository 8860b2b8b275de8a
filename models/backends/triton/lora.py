"""LoRA in Triton kernels. They read each row's adapter on the GPU, so one graph serves any mix."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eyrie.models.backends.interface import Linear
from eyrie.models.backends.lora import LoraRun, LoraUpdates, list_lora_ids
from eyrie.models.backends.triton.kernels.lora import StackedUpdates, add_lora
from eyrie.models.device import PADDED_SIZES, DeviceConfig

_GRAPH_ROWS = PADDED_SIZES[-1]


class TritonLora:
    def __init__(self, device_config: DeviceConfig) -> None:
        self._device_config = device_config
        # CUDA graphs hold the address of the first. Batches too large for one use the second.
        self._first_ids = torch.zeros(_GRAPH_ROWS, dtype=torch.int32, device=device_config.device)
        self._all_ids = self._first_ids

    def adapt(self, linear: Linear, bias: Tensor | None, updates: LoraUpdates) -> Linear:
        stacked = self._stack(updates, bias)

        def adapted(hidden: Tensor) -> Tensor:
            result, rows = linear(hidden).contiguous(), hidden.flatten(0, -2).contiguous()
            ids = self._first_ids if len(rows) <= _GRAPH_ROWS else self._all_ids
            add_lora(rows, ids, stacked, result.flatten(0, -2))
            return result

        return adapted

    def select(self, runs: Sequence[LoraRun]) -> None:
        ids = list_lora_ids(runs)
        ids = np.pad(ids, (0, max(0, _GRAPH_ROWS - len(ids))), "edge")
        self._all_ids = self._device_config.send(torch.from_numpy(ids))
        self._first_ids.copy_(self._all_ids[:_GRAPH_ROWS])

    def _stack(self, updates: LoraUpdates, bias: Tensor | None) -> StackedUpdates:
        flat = [update for own in updates.values() for update in own]
        table = torch.zeros(max(updates), max(map(len, updates.values())), 4, dtype=torch.int32)
        a = torch.cat([update.a.float() for update in flat])
        b = torch.zeros(len(a), max(len(update.b) for update in flat))
        gains, first = torch.ones(len(table), max(update.outputs.stop for update in flat)), 0
        for lora_id, own in updates.items():
            for number, update in enumerate(own):
                width, rank = update.b.shape
                table[lora_id - 1, number] = torch.tensor([first, rank, update.start, width])
                b[first : first + rank, :width] = update.scale * update.b.float().T
                if update.gains is not None:
                    gains[lora_id - 1, update.outputs] = update.gains
                first += rank
        put, device = self._device_config.put, self._device_config.device
        has_gains = any(update.gains is not None for update in flat)
        return StackedUpdates(
            table.to(device),
            put(a),
            put(b),
            max(len(update.a) for update in flat),
            gains.to(device) if has_gains else None,
            put(bias).contiguous() if has_gains and bias is not None else None,
        )
