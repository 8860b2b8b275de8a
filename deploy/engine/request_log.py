"""Records each request's timings in histograms, and in one line of the log."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prometheus_client import CollectorRegistry, Counter, Histogram

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.engine.request_stats import RequestStats
from eyrie.deploy.log_lines import explain, format_line

logger = logging.getLogger("eyrie.requests")

_BUCKETS_S = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_TIMINGS = {
    "admission": ("request_admission_time_seconds", "Time to read and prepare the input"),
    "queue": ("request_queue_time_seconds", "Time in the scheduler's queue"),
    "encoder": ("request_encoder_wait_time_seconds", "Time spent waiting for image embeddings"),
    "prefill": ("request_prefill_time_seconds", "The rest of the time to the first token"),
    "first_token": ("time_to_first_token_seconds", "From arrival to the first token"),
    "each_token": ("request_time_per_output_token_seconds", "Mean time per later token"),
    "total": ("e2e_request_latency_seconds", "From arrival to the end, if it finished"),
}
_current = ContextVar[RequestStats]("the request that this task serves")


def current_stats() -> RequestStats:
    """Those of the enclosing `RequestLogger.tracking`, or else new ones."""
    return _current.get(None) or RequestStats()


class RequestLogger:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        buckets = [round(edge, 4) for edge in _BUCKETS_S]
        self._timings = {
            key: Histogram(f"eyrie:{name}", meaning, registry=registry, buckets=buckets)
            for key, (name, meaning) in _TIMINGS.items()
        }
        self._outcomes = Counter("eyrie:requests", "Requests ended", ["outcome"], registry=registry)

    @contextmanager
    def tracking(self, route: str, x_request_id: str = "") -> Iterator[RequestStats]:
        """Enter it when a request arrives."""
        token = _current.set(stats := RequestStats(route, x_request_id))
        try:
            with self.logging_failure(stats):
                yield stats
        finally:
            _current.reset(token)

    @contextmanager
    def logging_failure(self, stats: RequestStats) -> Iterator[None]:
        try:
            yield
        except EyrieError as error:
            self.log_failure(stats, error)
            raise
        except Exception as error:
            if not stats.is_logged:  # its message is left out, since it may quote the request
                frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
                logging.getLogger(__name__).error(
                    "Request %s raised %s at:\n%s", stats.id, type(error).__name__, frames
                )
            self.log_failure(stats, EyrieError(type(error).__name__))
            raise
        except BaseException:  # anything that is not an `Exception` is a cancellation
            self.log(stats, "abort")
            raise

    def log_failure(self, stats: RequestStats, error: EyrieError) -> None:
        self.log(stats, str(error.status), **explain(error))

    def log(self, stats: RequestStats, outcome: str, **explanation: str) -> None:
        """`outcome` is a finish reason, "abort", or an HTTP status. Only the first one counts."""
        if stats.is_logged:
            return
        stats.is_logged = True
        self._outcomes.labels(outcome).inc()
        timings = stats.seconds()
        for key, seconds in timings.items():
            if key != "total" or outcome in ("stop", "length"):
                self._timings[key].observe(seconds)
        fields = {
            "request": stats.id,
            "route": stats.route,
            "outcome": outcome,
            **explanation,
            **stats.counts(),
            **{f"{name}_s": f"{seconds:.3f}" for name, seconds in timings.items()},
            "x_request_id": stats.x_request_id,
        }
        logger.info("%s", format_line(fields))
