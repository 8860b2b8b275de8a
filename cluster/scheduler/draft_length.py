"""Chooses how many tokens to draft, from the measured acceptance rates and the drafts' cost.

Now and then a step tries one draft more or fewer, and its time is compared with the previous
step's. Such ratios stay valid while the machine's own speed drifts. A drafter that runs a whole
block pays nearly all of its cost for the first draft, so with one a step also tries no drafts.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from operator import mul, truediv
from statistics import median
from typing import NamedTuple

from eyrie.cluster.scheduler.batch import InFlightBatch

_PRIOR_ACCEPTANCE = 0.7  # assumed until some drafts have been verified
_DECAY = 0.995  # each step multiplies the weight of earlier steps by this
_MIN_GAIN = 1.05  # a draft that would gain less than this is seldom tried
_FREE_TOKENS = 8  # until steps are timed, this many tokens are assumed to cost what one does
_PRIOR_COST_RATIO = 1.06  # and drafting one more token is assumed to cost this
_TRY_KNOWN_ONE_IN, _TRY_UNKNOWN_ONE_IN = 32, 4
_MIN_SAMPLES, _MAX_SAMPLES = 13, 21
_MIN_COST_RATIO = 1.02  # noise can hide a draft's cost, but no draft is free


class _AcceptanceRates:
    """For each position, how often its draft is accepted if the earlier ones were."""

    def __init__(self, num_positions: int) -> None:
        self._tried, self._accepted = [0.0] * num_positions, [0.0] * num_positions
        self._ever_tried, self._ever_accepted = 1, _PRIOR_ACCEPTANCE  # at the first position

    def add(self, num_drafts: int, num_accepted: int) -> None:
        if num_drafts:
            self._ever_tried += 1
            self._ever_accepted += num_accepted > 0
        for position in range(min(num_drafts, num_accepted + 1)):
            self._tried[position] += 1
            self._accepted[position] += position < num_accepted

    def decay(self) -> None:
        self._tried = [count * _DECAY for count in self._tried]
        self._accepted = [count * _DECAY for count in self._accepted]

    def mean_acceptance_length(self) -> list[float]:
        """One value for each draft length from 0. An untried position gets the previous rate."""
        rates = [self._ever_accepted / self._ever_tried]
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            rates.append((accepted + rates[-1]) / (tried + 1))
        return list(accumulate(accumulate(rates[1:], mul, initial=1.0)))


class _CostRatio:
    """How many times longer a step takes with one more draft."""

    def __init__(self, num_requests: int, length: int) -> None:
        num_tokens = (max(_FREE_TOKENS, num_requests * (n + 1)) for n in (length + 1, length))
        self.factor = max(_PRIOR_COST_RATIO, truediv(*num_tokens))
        self.samples: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self.measured_at = -1

    @property
    def is_known(self) -> bool:
        return len(self.samples) >= _MIN_SAMPLES

    def add(self, factor: float, step: int) -> None:
        self.samples.append(factor)
        self.factor, self.measured_at = max(_MIN_COST_RATIO, median(self.samples)), step


class _Step(NamedTuple):
    length: int
    seconds: float


class DraftLengthController:
    def __init__(
        self,
        num_positions: int,
        num_batches: int = 1,
        clock: Callable[[], float] = time.perf_counter,
        drafts_in_blocks: bool = False,
    ) -> None:
        self._max_length, self._clock = num_positions, clock
        self._drafts_in_blocks = drafts_in_blocks
        self._acceptance = _AcceptanceRates(num_positions)
        self._cost_ratios: dict[int, list[_CostRatio]] = {}
        self._latest: dict[int, _Step] = {}  # by the number of requests
        self._num_steps, self._period = 0, _TRY_KNOWN_ONE_IN
        self.speedup = 1.0  # over no drafts, as estimated for the latest choice
        # A request's step also waits for the other batches in flight. So a step is timed only if
        # they had the same draft length, and a trial lasts until they do. None is an untimed step.
        self._recent = deque[int | None]([None], maxlen=2 * num_batches - 1)
        self._trial_steps = 3 * num_batches - 2

    @property
    def is_between_trials(self) -> bool:
        """False for the steps just before a trial, in which the drafter must catch up."""
        return 0 < self._phase < self._period - 2

    @property
    def _phase(self) -> int:
        return self._num_steps // self._trial_steps % self._period

    def choose(self, num_requests: int, max_length: int) -> int:
        ratios = self._cost_ratios_for(num_requests)[:max_length]
        costs = accumulate((ratio.factor for ratio in ratios), mul, initial=1.0)
        gains = self._acceptance.mean_acceptance_length()
        speeds = list(map(truediv, gains, costs))
        best = speeds.index(max(speeds))
        self.speedup = speeds[best]
        # Ratio n compares the draft lengths n and n + 1.
        adjacent = [n for n in (best - 1, best) if 0 <= n < len(ratios)]
        if self._drafts_in_blocks and best > 1:
            adjacent.append(0)
        stalest = min(adjacent, key=lambda n: ratios[n].measured_at, default=None)
        if stalest is None:
            return best
        is_negligible = stalest == best and gains[best + 1] < _MIN_GAIN * gains[best]
        is_known = is_negligible or ratios[stalest].is_known
        self._period = _TRY_KNOWN_ONE_IN if is_known else _TRY_UNKNOWN_ONE_IN
        if None in self._recent or self._phase:
            return best
        return stalest if stalest < best else best + 1

    def observe(self, batch: InFlightBatch, sampled: Sequence[Sequence[int]]) -> None:
        """Call it with each batch's sampled tokens, before they are committed."""
        self._num_steps += 1
        self._acceptance.decay()
        is_usual = True  # prefill and long copies say nothing of the drafter's cost
        for request, seq, token_ids in zip(batch.requests, batch.seqs, sampled, strict=True):
            self._acceptance.add(min(seq.num_drafts, request.num_proposals), len(token_ids) - 1)
            is_usual &= request.is_decoding and seq.num_drafts <= request.num_proposals
        length, now = max(seq.num_drafts for seq in batch.seqs), self._clock()
        self._recent.append(length if is_usual else None)
        if set(self._recent) == {length}:
            # Between two samplings of a request, the same drafts are first made and then verified.
            seconds = now - max(request.sampled_at for request in batch.requests)
            self._compare(len(batch.seqs), _Step(length, max(seconds, 1e-9)))
        for request in batch.requests:
            request.sampled_at = now

    def _compare(self, num_requests: int, step: _Step) -> None:
        fewer, more = sorted([self._latest.get(num_requests, step), step])
        ratios = self._cost_ratios_for(num_requests)[fewer.length : more.length]
        has_block = self._drafts_in_blocks and fewer.length == 0
        if len(ratios) == 1 or (ratios and has_block):
            factor = more.seconds / fewer.seconds / prod(ratio.factor for ratio in ratios[1:])
            # Cap outliers where the cost can no longer pay: it buys one token, or a block of them.
            ratios[0].add(min(factor, self._max_length + 1 if has_block else 2), self._num_steps)
        self._latest[num_requests] = step

    def _cost_ratios_for(self, num_requests: int) -> list[_CostRatio]:
        """Batches whose sizes are within a factor of two share their ratios."""
        size = 1 << (num_requests.bit_length() - 1)
        if size not in self._cost_ratios:
            self._cost_ratios[size] = [
                _CostRatio(size, length) for length in range(self._max_length)
            ]
        return self._cost_ratios[size]
