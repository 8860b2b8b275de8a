"""Running totals of what the scheduler has done, for the metrics."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from eyrie.cluster.scheduler.request import Request

_DECAY = 0.995  # a recent mean weighs about the last 200 steps
_PERIOD_S, _NUM_PERIODS = 30, 240


@dataclass
class Period:
    """The decode steps in half a minute, and the tokens that they gave."""

    start: int  # in seconds since the epoch
    num_steps: int = 0
    num_tokens: int = 0


@dataclass
class SchedulerStats:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    decode_steps: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: Counter[int] = field(default_factory=Counter)
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    encoder_cache_hits: int = 0
    encoder_cache_misses: int = 0
    preemptions: int = 0
    recent_drafts: float = 0.0  # means for each decode step
    recent_tokens: float = 0.0
    history: deque[Period] = field(default_factory=lambda: deque(maxlen=_NUM_PERIODS))

    def count_step(self, request: Request, num_drafts: int, num_kept: int) -> None:
        """Call it once the step's tokens are committed."""
        if request.num_output_tokens == num_kept:
            self.prompt_tokens += request.num_prompt_tokens
        else:
            self.decode_steps += 1
            weight = max(1 - _DECAY, 1 / self.decode_steps)
            self.recent_drafts += weight * (num_drafts - self.recent_drafts)
            self.recent_tokens += weight * (num_kept - self.recent_tokens)
            self._add_to_history(num_kept)
        self.generation_tokens += num_kept
        self.drafts += num_drafts > 0
        self.draft_tokens += num_drafts
        self.accepted_tokens += num_kept - 1
        self.accepted_by_position.update(range(num_kept - 1))

    def _add_to_history(self, num_tokens: int) -> None:
        """A period without a step is left out."""
        start = int(time.time()) // _PERIOD_S * _PERIOD_S
        if not self.history or self.history[-1].start != start:
            self.history.append(Period(start))
        self.history[-1].num_steps += 1
        self.history[-1].num_tokens += num_tokens
