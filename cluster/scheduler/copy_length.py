"""Chooses how far to copy, from how often matches of each length have gone on.

Every match shows that, whether or not it was drafted from. So the rates need no trials.
"""

from collections.abc import Sequence

from eyrie.cluster.scheduler.ngram import MAX_MATCH, Match

_DECAY = 0.99  # each new token multiplies the weight of the earlier ones in its class by this
_PRIOR_WEIGHT = 4  # in tokens


class CopyLengthController:
    """Matches whose lengths are within a factor of two share a rate."""

    def __init__(self, max_length: int, step_cost_tokens: int) -> None:
        self._max_length, self._step_cost = max_length, step_cost_tokens
        classes = range(_class_of(MAX_MATCH) + 1)
        self._tried = [float(_PRIOR_WEIGHT) for _ in classes]
        self._right = [_PRIOR_WEIGHT * 2**n / (2**n + 4) for n in classes]

    def observe(self, match: Match, token_ids: Sequence[int], num_seen: int) -> None:
        """The match was found when the sequence had `num_seen` tokens."""
        for offset, token_id in enumerate(token_ids[num_seen:]):
            n = _class_of(match.length + offset)
            is_right = token_id == token_ids[match.source + offset]
            self._tried[n] = self._tried[n] * _DECAY + 1
            self._right[n] = self._right[n] * _DECAY + is_right
            if not is_right:
                return

    def choose(self, match: Match, num_requests: int) -> int:
        """The length that is expected to give the most tokens for this request's share of time."""
        num_tokens, cost, chance = 1.0, 1 + self._step_cost / num_requests, 1.0
        for length in range(self._max_length):
            n = _class_of(match.length + length)
            chance *= self._right[n] / self._tried[n]
            if chance * cost < num_tokens:
                return length
            num_tokens, cost = num_tokens + chance, cost + 1
        return self._max_length


def _class_of(match_length: int) -> int:
    return min(match_length, MAX_MATCH).bit_length()
