"""Gives a model its adapters as it loads. No layer or family needs to know of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eyrie.models.backends.interface import Linear
from eyrie.models.backends.lora import LoraUpdate
from eyrie.models.loading.weights import Weights
from eyrie.models.lora.loader import AdapterLoader
from eyrie.models.sharding import Size, Split


@dataclass(frozen=True)
class AdaptedWeights(Weights):
    """An update is fused, reordered and sharded as its module's matrix is, but never quantised.

    A shard with some of the inputs takes those of A. The sum over the shards then completes B A x.
    """

    adapters: Sequence[AdapterLoader] = ()

    def linear(
        self,
        in_features: Size,
        out_features_by_module: Mapping[str, Size],
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        weight = self.load_linear(in_features, out_features_by_module, bias, order)
        linear = self.linear_method.build(weight, self.backend)
        inputs, updates = Split.of(in_features), defaultdict(list)
        modules = {name: Split.of(size) for name, size in out_features_by_module.items()}
        for name, start, rows in _find_outputs(modules, order):
            for lora_id, adapter in enumerate(self.adapters, 1):
                if whole := adapter.load(self.under(name), inputs.total, modules[name].total):
                    # All are copies, since the file may be overwritten while the server runs.
                    a, b = inputs.take(whole.a, 1).clone(), whole.b[rows]
                    gains = None if whole.gains is None else whole.gains[rows]
                    updates[lora_id].append(LoraUpdate(start, a, b, whole.scale, gains))
        return self.backend.adapt_linear(linear, weight.bias, updates) if updates else linear

    def float32_router(self, in_features: int, name: str, num_experts: int) -> Linear:
        """In some precisions it is no backend's layer, so an adapter of it is refused in all."""
        return Weights.float32_router(replace(self, adapters=()), in_features, name, num_experts)


def _find_outputs(
    modules: Mapping[str, Split], order: Tensor | None
) -> Iterator[tuple[str, int, Tensor]]:
    """Each run of a fused layer's outputs from one module: its name, its start and its rows."""
    names, splits = list(modules), modules.values()
    rows = torch.cat([split.take(torch.arange(split.total)) for split in splits])
    owners = torch.repeat_interleave(torch.tensor([split.size for split in splits]))
    if order is not None:
        rows, owners = rows[order], owners[order]
    start = 0
    for owner, count in torch.stack(owners.unique_consecutive(return_counts=True), 1).tolist():
        yield names[owner], start, rows[start : start + count]
        start += count
