"""Cuts a prompt down to a number of tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal


@dataclass(frozen=True)
class Truncation:
    max_tokens: int  # in a request, -1 is as many as leave room for the completion
    side: Literal["left", "right"] = "left"  # that is dropped

    def keep(self, count: int) -> slice:
        """The part of any sequence that has `count` items and is on the side that stays."""
        return slice(-count, None) if count and self.side == "left" else slice(count)

    def keep_whole(self, lengths: Sequence[int]) -> slice:
        """The items that stay, if each has a length in tokens and none may be cut through."""
        ordered = reversed(lengths) if self.side == "left" else iter(lengths)
        return self.keep(bisect_right(list(accumulate(ordered)), self.max_tokens))
