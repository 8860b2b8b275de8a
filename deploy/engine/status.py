"""One replica's status, for the routes that describe all the replicas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from prometheus_client.core import Metric

from eyrie.cluster.coordinator import CoordinatorStatus
from eyrie.cluster.topology import WorkerInfo, WorkerStats
from eyrie.deploy.engine import metrics
from eyrie.deploy.engine.engine import Engine


@dataclass(frozen=True)
class ReplicaStatus:
    replica: str
    model: str
    coordinator: CoordinatorStatus
    metrics: Sequence[Metric]

    @classmethod
    def of(cls, engine: Engine, replica: str) -> Self:
        status = engine.coordinator.status()
        model = engine.input_processor.settings.api_name
        return cls(replica, model, status, metrics.collect(engine, status))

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
            "epoch": status.epoch,
            "ready": status.unready_reason is None,
            "num_requests_running": status.num_running,
            "num_requests_waiting": status.num_waiting,
            "encoder_cache_hits": status.stats.encoder_cache_hits,
            "encoder_cache_misses": status.stats.encoder_cache_misses,
            "workers": [_describe(w, status.worker_stats.get(w.address)) for w in status.workers],
            "links": links,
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
        "busy_seconds": worker_stats.busy_s if worker_stats else None,
    }
