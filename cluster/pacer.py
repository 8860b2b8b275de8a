"""Chooses how many tokens to draft, from how often drafts are right and what they cost.

Nothing is assumed about the hardware. Now and then a step tries one draft more or fewer, and its
time is compared with its neighbours'. Such ratios hold while the machine's own speed drifts.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from statistics import median

from eyrie.cluster.flight import Flight

_HOPE = 0.7  # the chance of a first draft, before any has been verified
_MEMORY = 0.995  # the weight that a step leaves to the verdicts before it
_STEPS_BETWEEN_TRIALS = 32
_LEAST_SAMPLES, _MOST_SAMPLES = 7, 11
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

    def tokens_a_step(self) -> list[float]:
        """For each length from 0. A place that is seldom tried is taken to be like the last."""
        chances = [_HOPE]
        for tried, right in zip(self._tried, self._right, strict=True):
            chances.append((right + chances[-1]) / (tried + 1))
        return list(accumulate(accumulate(chances[1:], mul, initial=1.0)))


class _Surcharge:
    """How much longer a step takes with one more draft."""

    def __init__(self) -> None:
        self.factor = _LEAST_SURCHARGE  # cheap until it is measured, so that it will be
        self.samples: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self.measured_at = -1

    def add(self, factor: float, step: int) -> None:
        self.samples.append(min(factor, 2))  # beyond that it never pays, so a stall counts as 2
        self.factor, self.measured_at = max(_LEAST_SURCHARGE, median(self.samples)), step


class Pacer:
    def __init__(self, longest: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._odds = _Odds(longest)
        # Batches within a factor of two in size share their surcharges.
        self._surcharges = defaultdict[int, list[_Surcharge]](
            lambda: [_Surcharge() for _ in range(longest)]
        )
        self._latest: dict[int, tuple[int, float]] = {}  # by batch size: drafts and seconds
        self._num_steps = 0

    def choose(self, num_requests: int) -> int:
        surcharges = self._surcharges[num_requests.bit_length()]
        costs = accumulate((surcharge.factor for surcharge in surcharges), mul, initial=1.0)
        speeds = [gain / cost for gain, cost in zip(self._odds.tokens_a_step(), costs, strict=True)]
        best = speeds.index(max(speeds))
        trials = {n: surcharges[min(n, best)] for n in (best - 1, best + 1) if 0 <= n < len(speeds)}
        trial = min(trials, key=lambda length: trials[length].measured_at)
        is_known = len(trials[trial].samples) >= _LEAST_SAMPLES
        return best if self._num_steps % (_STEPS_BETWEEN_TRIALS if is_known else 3) else trial

    def observe(self, flight: Flight, runs: Sequence[Sequence[int]]) -> None:
        """Call it with each verdict, before that is committed."""
        self._num_steps += 1
        self._odds.fade()
        for row, run in zip(flight.rows, runs, strict=True):
            self._odds.add(row.num_drafts, len(run) - 1)
        # From one verdict to the next, the same drafts are first made and then verified.
        now = self._clock()
        if all(request.is_decoding for request in flight.requests):
            seconds = now - max(request.judged_at for request in flight.requests)
            self._compare(len(flight.rows), max(row.num_drafts for row in flight.rows), seconds)
        for request in flight.requests:
            request.judged_at = now

    def _compare(self, num_requests: int, length: int, seconds: float) -> None:
        this = length, max(seconds, 1e-9)
        (fewer, quicker), (more, slower) = sorted([self._latest.get(num_requests, this), this])
        if more == fewer + 1:
            self._surcharges[num_requests.bit_length()][fewer].add(
                slower / quicker, self._num_steps
            )
        self._latest[num_requests] = this
