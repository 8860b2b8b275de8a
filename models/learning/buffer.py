"""The latest examples, in memory only and within a number of bytes."""

from collections import deque
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from eyrie.models.training.dataset import most_frequent
from eyrie.models.training.features import Example

_MAX_HELD_OUT = 128  # requests
_REUSE_DECAY = 0.6  # each use multiplies an example's chance of being sampled by this


class ReplayBuffer:
    """A new example is held out until it has judged a candidate, and is then trained on.

    So a candidate is judged on today's traffic, and no example is lost to training.
    """

    def __init__(self, max_bytes: int, epochs: int, seed: int) -> None:
        self._max_bytes, self._epochs = max_bytes, epochs
        self._rng = np.random.default_rng(seed)
        self.held_out: deque[Example] = deque()
        self._examples: deque[Example] = deque()
        self._uses: deque[int] = deque()
        self.num_bytes = 0
        self.is_held_out_full = False
        self._tokens_due = 0  # training stops when it has made its passes over the new tokens

    def __len__(self) -> int:
        return len(self.held_out) + len(self._examples)

    @property
    def has_tokens_due(self) -> bool:
        return self._tokens_due > 0 and bool(self._examples)

    def add(self, example: Example) -> None:
        self.held_out.append(example)
        self.num_bytes += example.states.nbytes
        while len(self.held_out) > _MAX_HELD_OUT or 2 * _size(self.held_out) > self._max_bytes:
            self._admit(self.held_out.popleft())
            self.is_held_out_full = True
        while self.num_bytes > self._max_bytes:
            self.num_bytes -= self._examples.popleft().states.nbytes
            self._uses.popleft()

    def release_held_out(self) -> None:
        while self.held_out:
            self._admit(self.held_out.popleft())
        self.is_held_out_full = False

    def sample(self, num_tokens: int) -> list[Example]:
        """Distinct examples, which are mostly those that have been used least."""
        scores = np.log(_REUSE_DECAY) * np.array(self._uses) + self._rng.gumbel(
            size=len(self._uses)
        )
        batch, cost = [], 0
        for at in np.argsort(-scores).tolist():
            batch.append(self._examples[at])
            self._uses[at] += 1
            if (cost := cost + batch[-1].cost) >= num_tokens:
                break
        in_buffer = sum(example.cost for example in self._examples)
        self._tokens_due = min(self._tokens_due, self._epochs * in_buffer) - cost
        return batch

    def choose_vocabulary(self, known: Tensor, vocab_size: int) -> Tensor:
        """The tokens that the training examples use most. Those in `known` fill it up."""
        token_ids = torch.cat([known[:0], *(each.completion_ids for each in self._examples)])
        return most_frequent(token_ids.bincount(minlength=vocab_size), len(known), favoured=known)

    def _admit(self, example: Example) -> None:
        self._examples.append(example)
        self._uses.append(0)
        self._tokens_due += self._epochs * example.cost


def _size(examples: Iterable[Example]) -> int:
    return sum(example.states.nbytes for example in examples)
