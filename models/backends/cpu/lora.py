"""LoRA inside the C matmul, so that fused layers need to know nothing of it."""

from collections.abc import Sequence
from ctypes import addressof, pointer
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.backends.cpu.linear import PackedLinear
from eyrie.models.backends.interface import Linear
from eyrie.models.backends.lora import LoraRun, LoraUpdate, LoraUpdates, list_lora_ids


class CpuLora:
    def __init__(self) -> None:
        self._batch = abi.LoraBatch()  # every adapted matrix points to it

    def adapt(self, linear: Linear, bias: Tensor | None, updates: LoraUpdates) -> Linear:
        packed = cast(PackedLinear, linear)
        packed.lora = lora = _PackedUpdates(updates, self._batch)
        packed.matrix.lora = addressof(lora.struct)
        return packed

    def select(self, runs: Sequence[LoraRun]) -> None:
        self._ids = list_lora_ids(runs)
        self._active = np.array(sorted({lora_id for lora_id, _ in runs if lora_id}), np.int32)
        batch = self._batch
        batch.ids, batch.num_ids = self._ids.ctypes.data, len(self._ids)
        batch.active, batch.num_active = self._active.ctypes.data, len(self._active)


class _PackedUpdates:
    """Each B lies right after its A in memory, so the kernel reads an adapter as one stream."""

    def __init__(self, updates: LoraUpdates, batch: abi.LoraBatch) -> None:
        self._owned: list[object] = []  # the memory that the structs point to
        num_adapters, num_updates = max(updates), max(map(len, updates.values()))
        table = (abi.LoraUpdate * (num_adapters * num_updates))()
        for lora_id, own in updates.items():
            for at, update in enumerate(own, (lora_id - 1) * num_updates):
                table[at] = self._pack(update)
        self.struct = abi.Lora(pointer(batch), table, num_adapters, num_updates)

    def _pack(self, update: LoraUpdate) -> abi.LoraUpdate:
        a, b = PackedLinear(_fold(update.a), None), PackedLinear(update.b, None)
        self._owned += a, b, update.gains
        gains = None if update.gains is None else abi.address(update.gains, b.out_features)
        return abi.LoraUpdate(a.matrix, b.matrix, gains, update.scale, update.start)


def _fold(a: Tensor) -> Tensor:
    """A as `lora.h` reads it, with half the inputs and twice the outputs."""
    lanes, (rank, num_inputs) = abi.panel_width() // 2, a.shape
    first, last = F.pad(a, (0, 0, 0, -rank % lanes)).unflatten(0, (-1, lanes)).tensor_split(2, -1)
    last = F.pad(last, (num_inputs % 2, 0))  # a middle input is in both halves, but counts once
    return torch.cat([first, last], 1).flatten(0, 1)
