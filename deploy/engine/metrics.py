"""The Prometheus metrics, under vLLM's names where it has them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from eyrie.cluster.coordinator import CoordinatorStatus
from eyrie.deploy.engine.engine import Engine

Labels = dict[str, str]


def collect(engine: Engine, status: CoordinatorStatus) -> list[Metric]:
    """The metrics of one replica."""
    front_end = [
        GaugeMetricFamily(f"eyrie:{name}", meaning, value)
        for name, value, meaning in (
            ("num_requests_in_admission", engine.num_admitting, "Requests being prepared"),
            ("request_memory_bytes", engine.memory.used_bytes, "Bytes that open requests hold"),
        )
    ]
    labelled = _labelled(status, engine.coordinator.config.max_drafts)
    return [*_totals(status), *labelled, *front_end, *engine.request_logger.registry.collect()]


def expose(by_replica: Iterable[tuple[Labels, Sequence[Metric]]]) -> bytes:
    """Each replica's metrics get its labels."""
    return generate_latest(_Merged(by_replica))


class _Merged(Collector):
    def __init__(self, by_replica: Iterable[tuple[Labels, Sequence[Metric]]]) -> None:
        self._by_replica = by_replica

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica_labels, families in self._by_replica:
            for own in families:
                family = merged.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                for name, labels, value, *_ in own.samples:
                    if not name.endswith("_created"):
                        family.add_sample(name, replica_labels | labels, value)
        yield from merged.values()


def _totals(status: CoordinatorStatus) -> Iterator[Metric]:
    total = status.stats
    counters = [
        ("prompt_tokens", total.prompt_tokens, "Tokens in prompts"),
        ("generation_tokens", total.generation_tokens, "Tokens generated"),
        ("decode_steps", total.decode_steps, "Steps after a request's first token"),
        ("spec_decode_num_drafts", total.drafts, "Decode steps that verified drafts"),
        ("spec_decode_num_draft_tokens", total.draft_tokens, "Draft tokens verified"),
        ("spec_decode_num_accepted_tokens", total.accepted_tokens, "Draft tokens accepted"),
        ("prefix_cache_queries", total.prefix_cache_queries, "Prompt tokens looked up"),
        ("prefix_cache_hits", total.prefix_cache_hits, "Prompt tokens found in the cache"),
        ("encoder_cache_hits", total.encoder_cache_hits, "Images that needed no encoding"),
        ("encoder_cache_misses", total.encoder_cache_misses, "Images queued for encoding"),
        ("num_preemptions", total.preemptions, "Requests sent back to wait for KV pages"),
        ("recoveries", status.epoch, "Recoveries from a lost or stalled worker"),
    ]
    gauges = [
        ("ready", status.unready_reason is None, "1 while the replica is serving"),
        ("num_requests_running", status.num_running, "Requests that hold KV pages"),
        ("num_requests_waiting", status.num_waiting, "Requests in the queue"),
        ("num_requests_awaiting_encoder", status.num_awaiting_encoder, "Running, but for an image"),
        ("kv_cache_usage_perc", status.kv_cache_usage, "KV pages held, 0 to 1"),
        ("encoder_cache_bytes", status.encoder_cache_bytes, "Bytes of image embeddings"),
        ("encoder_cache_pins", status.encoder_cache_pins, "Cached images that requests hold"),
    ]
    if learner := status.learner:
        counters += [
            (
                "learner_trained_tokens",
                learner.num_trained_tokens,
                "Tokens trained on, in all passes",
            ),
            ("learner_rejections", learner.num_rejections, "Candidates that did not win"),
        ]
        gauges += [
            ("drafter_version", learner.version, "Promotions of the drafter, over all starts"),
            ("learner_buffer_bytes", learner.buffer_bytes, "Bytes of examples in memory"),
            ("learner_healthy", learner.error is None, "1 while it runs and can store its drafter"),
        ]
    for kind, figures in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
        for name, value, meaning in figures:
            yield kind(f"eyrie:{name}", meaning, value=value)


def _labelled(status: CoordinatorStatus, num_positions: int) -> Iterator[Metric]:
    worker_stats = status.worker_stats.items()
    accepted = {at: status.stats.accepted_by_position[at] for at in range(num_positions)}
    yield _counter(
        "spec_decode_num_accepted_tokens_per_pos", "Drafts accepted", "position", accepted
    )
    busy_s = {address: stats.busy_s for address, stats in worker_stats}
    yield _counter("worker_busy_seconds", "Time spent computing", "worker", busy_s)
    restarts = {address: stats.num_restarts for address, stats in worker_stats}
    yield _counter("worker_restarts", "Times the worker was replaced", "worker", restarts)


def _counter(name: str, meaning: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = CounterMetricFamily(f"eyrie:{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
