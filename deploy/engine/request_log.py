"""Records each request's timings in histograms, and in one line of the log.

The line holds only numbers and our own words. An error's message may quote the request, so it is
left out.
"""

import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram

from eyrie.cluster.engine_messages import NewRequest, Scheduled
from eyrie.cluster.errors import EyrieError

logger = logging.getLogger("eyrie.requests")

_BUCKETS_S = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_TIMINGS = {
    "queue": ("request_queue_time_seconds", "Time in the scheduler's queue"),
    "first_token": ("time_to_first_token_seconds", "From arrival to the first token"),
    "each_token": ("request_time_per_output_token_seconds", "Mean time per later token"),
    "total": ("e2e_request_latency_seconds", "From arrival to the end, if it finished"),
}


class RequestStats:
    """One API request's counts and timings, from its arrival."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self._choices: Sequence[NewRequest] = ()
        self.scheduled: Scheduled | None = None  # of the first choice
        self._arrived_at = self._first_at = self._last_at = time.monotonic()
        self._num_tokens = self._num_first_tokens = 0

    @property
    def age(self) -> float:
        return time.monotonic() - self._arrived_at

    def record_choices(self, choices: Sequence[NewRequest]) -> None:
        self._choices = choices

    def record_tokens(self, num_tokens_so_far: int) -> None:
        self._num_tokens, self._last_at = num_tokens_so_far, time.monotonic()
        if not self._num_first_tokens:
            self._num_first_tokens, self._first_at = self._num_tokens, self._last_at

    def counts(self) -> dict[str, int]:
        """The counts for its first prompt, and the completion tokens of all its choices."""
        if not self._choices:
            return {}
        first = self._choices[0]
        num_scaled = sum(image.is_scaled_down for image in first.images)
        return {
            "images": len(first.images),
            **({"images_scaled_down": num_scaled} if num_scaled else {}),
            "prompt_tokens": len(first.token_ids),
            "cached_tokens": self.scheduled.num_cached_tokens if self.scheduled else 0,
            "completion_tokens": self._num_tokens,
        }

    def seconds(self) -> dict[str, float]:
        """The timings of the stages that the request has reached."""
        seconds = {}
        if self.scheduled:
            seconds["queue"] = self.scheduled.queue_time_s
        if self._num_first_tokens:
            seconds["first_token"] = self._first_at - self._arrived_at
        if num_later := (self._num_tokens - self._num_first_tokens) / (len(self._choices) or 1):
            seconds["each_token"] = (self._last_at - self._first_at) / num_later
        return seconds | {"total": self.age}


class RequestLogger:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        buckets = [round(edge, 4) for edge in _BUCKETS_S]
        self._timings = {
            key: Histogram(f"eyrie:{name}", meaning, registry=registry, buckets=buckets)
            for key, (name, meaning) in _TIMINGS.items()
        }
        self._outcomes = Counter("eyrie:requests", "Requests ended", ["outcome"], registry=registry)

    def log(self, stats: RequestStats, outcome: str) -> None:
        """`outcome` is a finish reason, "abort", or the HTTP status of an error."""
        self._outcomes.labels(outcome).inc()
        timings = stats.seconds()
        for key, seconds in timings.items():
            if key != "total" or outcome in ("stop", "length"):
                self._timings[key].observe(seconds)
        fields = [f"{name}={count}" for name, count in stats.counts().items()]
        fields += [f"{name}_s={seconds:.3f}" for name, seconds in timings.items()]
        logger.info("request=%s outcome=%s %s", stats.id, outcome, " ".join(fields))

    @contextmanager
    def logging_failure(self, stats: RequestStats) -> Iterator[None]:
        try:
            yield
        except EyrieError as error:
            self.log(stats, str(error.status))
            raise
        except BaseException as error:  # anything that is not an `Exception` is a cancellation
            self.log(stats, "500" if isinstance(error, Exception) else "abort")
            raise
