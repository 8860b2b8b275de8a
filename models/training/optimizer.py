"""One update of a drafter's weights: Muon for the matrices, and AdamW for the norms."""

import math
from collections.abc import Sequence

import torch

from eyrie.models.device import has_fast_bfloat16
from eyrie.models.errors import CheckpointError
from eyrie.models.training.features import Example
from eyrie.models.training.model import DraftModel
from eyrie.models.training.muon import Muon
from eyrie.models.training.recipe import Recipe
from eyrie.models.training.unroll import TrainingBatch

# On a CPU a batch is split into parts, since larger tensors would be newly mapped every time.
_CPU_PART_TOKENS = 700


class DraftOptimizer:
    def __init__(self, draft_model: DraftModel, recipe: Recipe) -> None:
        self._draft_model, self._recipe = draft_model, recipe
        matrices, vectors = (
            [p for p in draft_model.parameters if p.ndim == ndim] for ndim in (2, 1)
        )
        self.optimizers = [
            Muon(matrices, recipe.learning_rate, recipe.weight_decay),
            torch.optim.AdamW(vectors, recipe.learning_rate, (0.9, 0.95), weight_decay=0),
        ]

    def pack(self, examples: Sequence[Example]) -> list[TrainingBatch]:
        num_tokens = sum(len(example.completion_ids) for example in examples)
        is_cpu = self._draft_model.device.type == "cpu"
        count = min(len(examples), math.ceil(num_tokens / _CPU_PART_TOKENS) if is_cpu else 1)
        return [self._draft_model.pack(examples[first::count]) for first in range(count)]

    def update(self, batch: list[TrainingBatch], learning_rate: float) -> float:
        device, losses = self._draft_model.device, []
        for part in batch:
            with torch.autocast(device.type, torch.bfloat16, has_fast_bfloat16(device)):
                loss = self._draft_model.loss(part, self._recipe)
            losses.append(loss * len(part.drafting) / count_tokens(batch))
            losses[-1].backward()
        if not torch.nn.utils.clip_grad_norm_(self._draft_model.parameters, 1.0).isfinite():
            raise CheckpointError(
                "training met a number that is not finite, in a stored feature or in the drafter "
                "being continued; choose another --out or --init-from"
            )
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        return sum(loss.item() for loss in losses)


def count_tokens(batch: list[TrainingBatch]) -> int:
    return sum(len(part.drafting) for part in batch)
