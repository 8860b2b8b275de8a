"""The stored features that a drafter is trained on. Only their sizes are held in memory."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from eyrie.models.training.features import Example

_MIN_UPDATES_PER_EPOCH = 16


class FeatureDataset:
    def __init__(self, paths: Sequence[Path], vocab_size: int) -> None:
        self.paths = list(paths)
        self._uses = torch.zeros(vocab_size, dtype=torch.int64)
        self._costs = []
        self.num_tokens = 0
        for path in paths:
            example = Example.load(path)
            completion = example.completion_ids
            self._uses.index_add_(0, completion, torch.ones_like(completion))
            self.num_tokens += len(completion)
            self._costs.append(example.cost)

    def most_frequent(self, count: int, favoured: Tensor | None = None) -> Tensor:
        return most_frequent(self._uses, count, favoured)

    def batches(
        self, num_tokens: int, epochs: int, seed: int, skip: int
    ) -> Iterator[list[Example]]:
        """Shuffled batches of about `num_tokens` completion tokens, from batch number `skip` on."""
        num_tokens = min(num_tokens, self.num_tokens // _MIN_UPDATES_PER_EPOCH)
        for paths in islice(
            self._shuffle_into_batches(num_tokens, epochs, random.Random(seed)), skip, None
        ):
            yield [Example.load(path) for path in paths]

    def _shuffle_into_batches(
        self, num_tokens: int, epochs: int, rng: random.Random
    ) -> Iterator[list[Path]]:
        batch, size = [], 0
        for _ in range(epochs):
            for number in rng.sample(range(len(self.paths)), len(self.paths)):
                batch.append(self.paths[number])
                size += self._costs[number]
                if size >= num_tokens:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch


def most_frequent(uses: Tensor, count: int, favoured: Tensor | None = None) -> Tensor:
    """The most used token ids, ascending. Ties go to the `favoured`, then to the lower id."""
    scores = 2 * uses
    if favoured is not None:
        scores[favoured] += 1
    return scores.argsort(descending=True, stable=True)[:count].sort().values
