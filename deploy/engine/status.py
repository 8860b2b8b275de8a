"""One replica's status, for the routes that describe all the replicas."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from prometheus_client.core import Metric

from eyrie.cluster.coordinator import CoordinatorStatus
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.topology import WorkerInfo, WorkerStats
from eyrie.deploy.engine import metrics
from eyrie.deploy.engine.engine import Engine


@dataclass(frozen=True)
class ReplicaStatus:
    replica: str
    model: str
    config: SchedulerConfig
    num_admitting: int
    coordinator: CoordinatorStatus
    metrics: Sequence[Metric]

    @classmethod
    def of(cls, engine: Engine, replica: str) -> Self:
        status = engine.coordinator.status()
        model, config = engine.input_processor.settings.api_name, engine.coordinator.config
        figures = metrics.collect(engine, status)
        return cls(replica, model, config, engine.num_admitting, status, figures)

    def describe(self) -> dict[str, Any]:
        """The replica's entry in /cluster."""
        status = self.coordinator
        links = [
            {"from": str(link.sender), "to": str(link.receiver), "transport": link.transport}
            for worker in status.workers
            if (link := worker.link)
        ]
        return {
            "id": self.replica,
            "model": self.model,
            "epoch": status.epoch,
            "ready": status.unready_reason is None,
            "unready_reason": status.unready_reason,
            "max_num_seqs": self.config.max_num_seqs,
            "num_requests_in_admission": self.num_admitting,
            "num_requests_running": status.num_running,
            "num_requests_waiting": status.num_waiting,
            "num_requests_awaiting_encoder": status.num_awaiting_encoder,
            "num_preemptions": status.stats.preemptions,
            "kv_cache_usage": status.kv_cache_usage,
            "kv_cache_tokens": self.config.capacity_tokens,
            "prefix_cache_queries": status.stats.prefix_cache_queries,
            "prefix_cache_hits": status.stats.prefix_cache_hits,
            "encoder_cache_bytes": status.encoder_cache_bytes,
            "encoder_cache_max_bytes": self.config.encoder_cache_bytes,
            "encoder_cache_hits": status.stats.encoder_cache_hits,
            "encoder_cache_misses": status.stats.encoder_cache_misses,
            "speculation": self._describe_speculation(),
            "learner": asdict(status.learner) if status.learner else None,
            "workers": [_describe(w, status.worker_stats.get(w.address)) for w in status.workers],
            "links": links,
        }

    def _describe_speculation(self) -> dict[str, Any] | None:
        stats = self.coordinator.stats
        if not self.config.max_drafts:
            return None
        return {
            "drafts_per_step": stats.recent_drafts,
            "tokens_per_step": stats.recent_tokens,
            "estimated_speedup": self.coordinator.speculation_speedup,
            "history": [asdict(period) for period in stats.history],
        }


def _describe(worker: WorkerInfo, worker_stats: WorkerStats | None) -> dict[str, Any]:
    return {
        "name": str(worker.address),
        "role": worker.address.role,
        "node": worker.node,
        "host": worker.host,
        "pid": worker.pid,
        "device": worker.device,
        "layers": [worker.layers.start, worker.layers.stop] if worker.layers else None,
        "shard": worker.address.shard,
        "num_shards": worker.num_shards,
        "busy_seconds": worker_stats.busy_s if worker_stats else None,
        "restarts": worker_stats.num_restarts if worker_stats else 0,
    }
