"""What one replica can say of itself, for routes that describe them all."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from prometheus_client.core import Metric

from eyrie.cluster.scheduler.scheduler import Scheduler
from eyrie.cluster.topology import Address, WorkerInfo, WorkerStats
from eyrie.deploy.engine import metrics
from eyrie.deploy.engine.engine import Engine


@dataclass(frozen=True)
class Activity:
    """Its fields are keys of /cluster, named as the metrics are."""

    num_requests_running: int
    num_requests_waiting: int
    encoder_cache_hits: int
    encoder_cache_misses: int

    @classmethod
    def of(cls, scheduler: Scheduler) -> Self:
        total = scheduler.stats
        requests = len(scheduler.running), len(scheduler.waiting)
        return cls(*requests, total.encoder_cache_hits, total.encoder_cache_misses)


@dataclass(frozen=True)
class Status:
    replica: str
    epoch: int
    unready_reason: str | None
    workers: Sequence[WorkerInfo]
    worker_stats: Mapping[Address, WorkerStats]
    activity: Activity
    metrics: Sequence[Metric]

    @classmethod
    def of(cls, engine: Engine, replica: str) -> Self:
        own = engine.coordinator
        return cls(
            replica,
            own.epoch,
            own.unready_reason,
            own.pipeline.workers,
            own.pipeline.worker_stats,
            Activity.of(own.scheduler),
            metrics.collect(engine),
        )

    def describe(self) -> dict[str, Any]:
        links = [
            {"from": str(link.sender), "to": str(link.receiver), "transport": link.transport}
            for worker in self.workers
            if (link := worker.link)
        ]
        return {
            "id": self.replica,
            "epoch": self.epoch,
            "ready": self.unready_reason is None,
            **asdict(self.activity),
            "workers": [_describe(w, self.worker_stats.get(w.address)) for w in self.workers],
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
