"""The training loop. It keeps to a time limit, and its state can be saved and restored."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

import torch

from eyrie.models.device import has_fast_bfloat16
from eyrie.models.errors import CheckpointError
from eyrie.models.training.dataset import FeatureDataset
from eyrie.models.training.features import Example
from eyrie.models.training.model import DraftModel
from eyrie.models.training.muon import Muon
from eyrie.models.training.recipe import Recipe
from eyrie.models.training.unroll import TrainingBatch

_WARMUP_SHARE = 0.03
# On a CPU, Muon's step costs as much as 800 tokens. So with ample data, updates grow instead.
_ENOUGH_UPDATES_PER_EPOCH, _MAX_GROWTH = 512, 4
# On a CPU a batch is split into parts, since larger tensors would be newly mapped every time.
_CPU_PART_TOKENS = 700


@dataclass
class Progress:
    tokens_per_update: int
    num_updates: int = 0
    num_tokens: int = 0
    share: float = 0.0  # the share of the run that is done, by tokens or by time, whichever is more


class Trainer:
    def __init__(self, draft_model: DraftModel, dataset: FeatureDataset, recipe: Recipe) -> None:
        self._draft_model, self._dataset, self._recipe = draft_model, dataset, recipe
        matrices, vectors = (
            [p for p in draft_model.parameters if p.ndim == ndim] for ndim in (2, 1)
        )
        self._optimizers = [
            Muon(matrices, recipe.learning_rate, recipe.weight_decay),
            torch.optim.AdamW(vectors, recipe.learning_rate, (0.9, 0.95), weight_decay=0),
        ]
        least, ample = recipe.tokens_per_update, dataset.num_tokens // _ENOUGH_UPDATES_PER_EPOCH
        self.progress = Progress(min(max(least, ample), _MAX_GROWTH * least))

    def train(self, deadline: float = math.inf) -> Iterator[float]:
        """Yields the loss after each update. The learning rate is down to zero by the deadline."""
        recipe, progress = self._recipe, self.progress
        batches = self._dataset.batches(
            progress.tokens_per_update, recipe.epochs, recipe.seed, skip=progress.num_updates
        )
        started, share_before = time.monotonic(), progress.share
        packed = _prefetched(map(self._pack, batches))
        while progress.share < 1 and (batch := next(packed, None)):
            num_tokens = progress.num_tokens + _count_tokens(batch)
            by_tokens = num_tokens / (recipe.epochs * self._dataset.num_tokens)
            warmed = max(by_tokens, progress.share) / _WARMUP_SHARE
            loss = self._update(batch, recipe.learning_rate * min(warmed, 1 - progress.share))

            spent = (time.monotonic() - started) / max(deadline - started, 1e-9)
            progress.share = min(1, max(by_tokens, share_before + (1 - share_before) * spent))
            progress.num_updates += 1
            progress.num_tokens = num_tokens
            yield loss

    def state(self) -> dict[str, Any]:
        return {
            "progress": asdict(self.progress),
            "parameters": [parameter.detach() for parameter in self._draft_model.parameters],
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.progress = Progress(**state["progress"])
        for parameter, value in zip(self._draft_model.parameters, state["parameters"], strict=True):
            parameter.detach().copy_(value)
        for optimizer, own in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)

    def _pack(self, examples: list[Example]) -> list[TrainingBatch]:
        num_tokens = sum(len(example.completion_ids) for example in examples)
        is_cpu = self._draft_model.device.type == "cpu"
        count = min(len(examples), math.ceil(num_tokens / _CPU_PART_TOKENS) if is_cpu else 1)
        return [self._draft_model.pack(examples[first::count]) for first in range(count)]

    def _update(self, batch: list[TrainingBatch], learning_rate: float) -> float:
        device, losses = self._draft_model.device, []
        for part in batch:
            with torch.autocast(device.type, torch.bfloat16, has_fast_bfloat16(device)):
                loss = self._draft_model.loss(part, self._recipe)
            losses.append(loss * len(part.drafting) / _count_tokens(batch))
            losses[-1].backward()
        if not torch.nn.utils.clip_grad_norm_(self._draft_model.parameters, 1.0).isfinite():
            raise CheckpointError(
                "training met a number that is not finite, in a stored feature or in the drafter "
                "being continued; choose another --out or --init-from"
            )
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        return sum(loss.item() for loss in losses)


def _count_tokens(batch: list[TrainingBatch]) -> int:
    return sum(len(part.drafting) for part in batch)


def _prefetched(batches: Iterator[list[TrainingBatch]]) -> Iterator[list[TrainingBatch]]:
    """Read each batch while the previous one is trained on, so that a GPU never waits for it."""
    with ThreadPoolExecutor(1, "eyrie-features") as thread:
        coming = thread.submit(next, batches, None)
        while batch := coming.result():
            coming = thread.submit(next, batches, None)
            yield batch
