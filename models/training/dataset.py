"""The stored answers that a drafter learns from. Only their sizes are held in memory."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from eyrie.models.training.features import Example

_LEAST_UPDATES_AN_EPOCH = 16


class FeatureDataset:
    def __init__(self, paths: Sequence[Path], vocab_size: int) -> None:
        self.paths = list(paths)
        self._uses = torch.zeros(vocab_size, dtype=torch.int64)
        self._costs = []
        self.num_tokens = 0
        for path in paths:
            example = Example.load(path)
            answer = example.answer_ids
            self._uses.index_add_(0, answer, torch.ones_like(answer))
            self.num_tokens += len(answer)
            # Prompts count for a little, or a batch of one-word answers would hold hundreds.
            self._costs.append(max(len(answer), len(example.states) // 8))

    def most_frequent(self, count: int, favoured: Tensor | None = None) -> Tensor:
        """Ascending ids. Ties go to the favoured, then to the lower id: usually the commoner."""
        scores = 2 * self._uses
        if favoured is not None:
            scores[favoured] += 1
        return scores.argsort(descending=True, stable=True)[:count].sort().values

    def batches(
        self, num_tokens: int, epochs: int, seed: int, skip: int
    ) -> Iterator[list[Example]]:
        """Shuffled batches of about `num_tokens` answer tokens, without the first `skip`."""
        num_tokens = min(num_tokens, self.num_tokens // _LEAST_UPDATES_AN_EPOCH)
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
