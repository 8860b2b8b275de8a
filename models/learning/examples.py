"""Joins the rows of a drafter's steps into one training example for each request."""

import threading
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from eyrie.models.training.features import Example

_MAX_COMPLETION_TOKENS = 1024
_MAX_BYTES = 256 << 20


@dataclass
class _OpenExample:
    num_prompt_rows: int
    end: int  # the position after its last row
    token_ids: list[Tensor]
    states: list[Tensor]
    num_rows: int = 0
    num_bytes: int = 0
    is_new: bool = True  # `take` has not yet seen it


class ExampleCollector:
    """`take` may be called from another thread. Rows are dropped while there is no room."""

    def __init__(self) -> None:
        self._open: dict[str, _OpenExample] = {}
        self._num_bytes = 0
        self._lock = threading.Lock()

    def is_new(self, request_id: str) -> bool:
        return request_id not in self._open and self._num_bytes < _MAX_BYTES

    def wants(self, request_id: str, start: int) -> bool:
        """A request that has missed a step, or was preempted, keeps the rows that it has."""
        example = self._open.get(request_id)
        return (
            example is not None
            and example.end == start
            and example.num_rows - example.num_prompt_rows < _MAX_COMPLETION_TOKENS
            and self._num_bytes < _MAX_BYTES
        )

    def add(self, request_id: str, end: int, next_token_ids: Tensor, states: Tensor) -> None:
        """The first rows of a request are the end of its prompt."""
        with self._lock:
            example = self._open.setdefault(request_id, _OpenExample(len(states) - 1, end, [], []))
            example.token_ids.append(next_token_ids)
            example.states.append(states)
            example.end = end
            example.num_rows += len(states)
            example.num_bytes += states.nbytes
            self._num_bytes += states.nbytes

    def take(self, open_requests: Collection[str]) -> list[Example]:
        """The examples of ended requests. A new one may be newer than `open_requests`."""
        ended = []
        with self._lock:
            for request_id, example in list(self._open.items()):
                if not example.is_new and request_id not in open_requests:
                    ended.append(self._open.pop(request_id))
                    self._num_bytes -= example.num_bytes
                example.is_new = False
        return [
            Example(torch.cat(each.token_ids), each.num_prompt_rows, torch.cat(each.states))
            for each in ended
            if each.num_rows - each.num_prompt_rows > 1  # the first token has nothing to draft
        ]
