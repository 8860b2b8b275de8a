"""Prompt lookup: drafts by copying, since text that has begun to repeat usually goes on."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

MIN_MATCH = 3  # after a shorter match, a trained drafter is right more often
MAX_MATCH = 32  # a longer match is hardly more likely to go on
_MAX_CANDIDATES = 32
_MAX_INDEXED_AT_ONCE = 8192  # tokens, so that a long prompt delays no step by more than about 2 ms


class Match(NamedTuple):
    """The sequence's last `length` tokens also occur just before position `source`."""

    length: int
    source: int

    def copy(self, token_ids: Sequence[int], count: int) -> list[int]:
        following = token_ids[self.source : self.source + count]  # a match near the end is repeated
        return [following[n % len(following)] for n in range(count)]


class NgramProposer:
    """Follows one sequence as it grows. Its index is a hash chain of trigrams, as in LZ77."""

    def __init__(self) -> None:
        self._latest: dict[int, int] = {}  # by a trigram's hash: the position after it
        self._earlier = array("i", [0] * MIN_MATCH)  # by such a position: the one before, or 0
        self.match: Match | None = None
        self.num_seen = 0

    def update(self, token_ids: Sequence[int]) -> Match | None:
        """Find the longest match of the sequence's end. Of equals, the one being copied wins."""
        self._index(token_ids)
        sources = list(islice(self._occurrences(token_ids[-MIN_MATCH:]), _MAX_CANDIDATES))
        if self.match:
            sources.insert(0, self.match.source + len(token_ids) - self.num_seen)
        self.match, self.num_seen = None, len(token_ids)
        for source in sources:
            length = self.match.length + 1 if self.match else MIN_MATCH
            while length <= min(source, MAX_MATCH) and (
                token_ids[source - length : source] == token_ids[-length:]
            ):
                self.match, length = Match(length, source), length + 1
        return self.match

    def _index(self, token_ids: Sequence[int]) -> None:
        start = len(self._earlier)
        for source in range(start, min(len(token_ids), start + _MAX_INDEXED_AT_ONCE)):
            key = hash(tuple(token_ids[source - MIN_MATCH : source]))
            self._earlier.append(self._latest.get(key, 0))
            self._latest[key] = source

    def _occurrences(self, trigram: Sequence[int]) -> Iterator[int]:
        """The positions after it, the latest first."""
        source = self._latest.get(hash(tuple(trigram)), 0)
        while source:
            yield source
            source = self._earlier[source]
