"""Chooses how many tokens to draft, from how often drafts are right and what they cost.

Now and then a step tries one draft more or fewer, and its time is compared with its neighbours'.
Such ratios hold while the machine's own speed drifts.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul, truediv
from statistics import median
from typing import NamedTuple

from eyrie.cluster.scheduler.batch import InFlightBatch

_HOPE = 0.7  # the chance of a first draft, before any has been verified
_MEMORY = 0.995  # the weight that a step leaves to the verdicts before it
_LEAST_GAIN = 1.05  # for less, there is no hurry to learn what a draft costs
_FREE_ROWS = 8  # until steps are timed, so many rows are taken to cost what one does
_TRY_KNOWN_ONE_IN, _TRY_UNKNOWN_ONE_IN = 32, 4
_LEAST_SAMPLES, _MOST_SAMPLES = 13, 21
_LEAST_SURCHARGE = 1.02  # noise can hide a draft's cost, but none is free


class _Odds:
    """Of each draft being right, if those before it were."""

    def __init__(self, longest: int) -> None:
        self._tried, self._right = [0.0] * longest, [0.0] * longest

    def add(self, num_drafts: int, num_right: int) -> None:
        for place in range(min(num_drafts, num_right + 1)):
            self._tried[place] += 1
            self._right[place] += place < num_right

    def fade(self) -> None:
        self._tried = [count * _MEMORY for count in self._tried]
        self._right = [count * _MEMORY for count in self._right]

    def mean_acceptance_length(self) -> list[float]:
        """For each length from 0. A place that is seldom tried is taken to be like the last."""
        chances = [_HOPE]
        for tried, right in zip(self._tried, self._right, strict=True):
            chances.append((right + chances[-1]) / (tried + 1))
        return list(accumulate(accumulate(chances[1:], mul, initial=1.0)))


class _Surcharge:
    """How much longer a step takes with one more draft."""

    def __init__(self, num_requests: int, length: int) -> None:
        seqs = (max(_FREE_ROWS, num_requests * (n + 1)) for n in (length + 1, length))
        self.factor = max(_LEAST_SURCHARGE, truediv(*seqs))
        self.samples: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self.measured_at = -1

    @property
    def is_known(self) -> bool:
        return len(self.samples) >= _LEAST_SAMPLES

    def add(self, factor: float, step: int) -> None:
        self.samples.append(min(factor, 2))  # beyond that it never pays, so a stall counts as 2
        self.factor, self.measured_at = max(_LEAST_SURCHARGE, median(self.samples)), step


class _Step(NamedTuple):
    length: int
    seconds: float


class DraftLengthController:
    def __init__(
        self, longest: int, num_flights: int = 1, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._longest, self._clock = longest, clock
        self._odds = _Odds(longest)
        self._surcharges: dict[int, list[_Surcharge]] = {}
        self._latest: dict[int, _Step] = {}  # by the number of requests
        self._num_steps = 0
        # A request's step also waits for the other flights. So it counts only if they had the same
        # length, and a trial lasts for long enough that they do. None: it had prefill.
        self._recent = deque[int | None]([None], maxlen=2 * num_flights - 1)
        self._trial_steps = 3 * num_flights - 2

    def choose(self, num_requests: int, most: int) -> int:
        surcharges = self._surcharges_for(num_requests)[:most]
        costs = accumulate((surcharge.factor for surcharge in surcharges), mul, initial=1.0)
        gains = self._odds.mean_acceptance_length()
        speeds = list(map(truediv, gains, costs))
        best = speeds.index(max(speeds))
        # Surcharge n lies between lengths n and n + 1.
        beside = [n for n in (best - 1, best) if 0 <= n < len(surcharges)]
        stalest = min(beside, key=lambda n: surcharges[n].measured_at, default=None)
        if stalest is None:
            return best
        is_hopeless = stalest == best and gains[best + 1] < _LEAST_GAIN * gains[best]
        if not self._is_time_to_try(is_hopeless or surcharges[stalest].is_known):
            return best
        return best - 1 if stalest < best else best + 1

    def observe(self, flight: InFlightBatch, runs: Sequence[Sequence[int]]) -> None:
        """Call it with each verdict, before that is committed."""
        self._num_steps += 1
        self._odds.fade()
        for seq, run in zip(flight.seqs, runs, strict=True):
            self._odds.add(seq.num_drafts, len(run) - 1)
        length, now = max(seq.num_drafts for seq in flight.seqs), self._clock()
        self._recent.append(length if all(r.is_decoding for r in flight.requests) else None)
        if set(self._recent) == {length}:
            # From one verdict to the next, the same drafts are first made and then verified.
            seconds = now - max(request.judged_at for request in flight.requests)
            self._compare(len(flight.seqs), _Step(length, max(seconds, 1e-9)))
        for request in flight.requests:
            request.judged_at = now

    def _is_time_to_try(self, is_known: bool) -> bool:
        period = _TRY_KNOWN_ONE_IN if is_known else _TRY_UNKNOWN_ONE_IN
        return None not in self._recent and self._num_steps // self._trial_steps % period == 0

    def _compare(self, num_requests: int, step: _Step) -> None:
        fewer, more = sorted([self._latest.get(num_requests, step), step])
        if more.length == fewer.length + 1:
            surcharge = self._surcharges_for(num_requests)[fewer.length]
            surcharge.add(more.seconds / fewer.seconds, self._num_steps)
        self._latest[num_requests] = step

    def _surcharges_for(self, num_requests: int) -> list[_Surcharge]:
        """Batches within a factor of two in size share them."""
        size = 1 << (num_requests.bit_length() - 1)
        if size not in self._surcharges:
            self._surcharges[size] = [_Surcharge(size, length) for length in range(self._longest)]
        return self._surcharges[size]
