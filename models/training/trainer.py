"""The training loop. It keeps to a time limit, and its state can be saved and restored."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from eyrie.models.training.dataset import FeatureDataset
from eyrie.models.training.model import DraftModel
from eyrie.models.training.optimizer import DraftOptimizer, count_tokens
from eyrie.models.training.recipe import Recipe
from eyrie.models.training.unroll import TrainingBatch

_WARMUP_SHARE = 0.03
# On a CPU, Muon's step costs as much as 800 tokens. So with ample data, updates grow instead.
_ENOUGH_UPDATES_PER_EPOCH, _MAX_GROWTH = 512, 4


@dataclass
class Progress:
    tokens_per_update: int
    num_updates: int = 0
    num_tokens: int = 0
    share: float = 0.0  # the share of the run that is done, by tokens or by time, whichever is more


class Trainer:
    def __init__(self, draft_model: DraftModel, dataset: FeatureDataset, recipe: Recipe) -> None:
        self._draft_model, self._dataset, self._recipe = draft_model, dataset, recipe
        self._optimizer = DraftOptimizer(draft_model, recipe)
        least, ample = recipe.tokens_per_update, dataset.num_tokens // _ENOUGH_UPDATES_PER_EPOCH
        self.progress = Progress(min(max(least, ample), _MAX_GROWTH * least))

    def train(self, deadline: float = math.inf) -> Iterator[float]:
        """Yields the loss after each update. The learning rate is down to zero by the deadline."""
        recipe, progress = self._recipe, self.progress
        batches = self._dataset.batches(
            progress.tokens_per_update, recipe.epochs, recipe.seed, skip=progress.num_updates
        )
        started, share_before = time.monotonic(), progress.share
        packed = _prefetched(map(self._optimizer.pack, batches))
        while progress.share < 1 and (batch := next(packed, None)):
            num_tokens = progress.num_tokens + count_tokens(batch)
            by_tokens = num_tokens / (recipe.epochs * self._dataset.num_tokens)
            warmed = max(by_tokens, progress.share) / _WARMUP_SHARE
            learning_rate = recipe.learning_rate * min(warmed, 1 - progress.share)
            loss = self._optimizer.update(batch, learning_rate)

            spent = (time.monotonic() - started) / max(deadline - started, 1e-9)
            progress.share = min(1, max(by_tokens, share_before + (1 - share_before) * spent))
            progress.num_updates += 1
            progress.num_tokens = num_tokens
            yield loss

    def state(self) -> dict[str, Any]:
        return {
            "progress": asdict(self.progress),
            "parameters": [parameter.detach() for parameter in self._draft_model.parameters],
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizer.optimizers],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.progress = Progress(**state["progress"])
        for parameter, value in zip(self._draft_model.parameters, state["parameters"], strict=True):
            parameter.detach().copy_(value)
        for optimizer, own in zip(self._optimizer.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)


def _prefetched(batches: Iterator[list[TrainingBatch]]) -> Iterator[list[TrainingBatch]]:
    """Read each batch while the previous one is trained on, so that a GPU never waits for it."""
    with ThreadPoolExecutor(1, "eyrie-features") as thread:
        coming = thread.submit(next, batches, None)
        while batch := coming.result():
            coming = thread.submit(next, batches, None)
            yield batch
