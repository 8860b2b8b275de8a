"""What one replica can say of itself, for routes that describe them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from prometheus_client.core import Metric

from eyrie.cluster.topology import WorkerInfo
from eyrie.deploy import metrics
from eyrie.deploy.engine import Engine


@dataclass(frozen=True)
class Status:
    replica: str
    epoch: int
    trouble: str | None
    workers: Sequence[WorkerInfo]
    metrics: Sequence[Metric]

    @classmethod
    def of(cls, engine: Engine, replica: str) -> Self:
        own = engine.coordinator
        return cls(replica, own.epoch, own.trouble, own.pipeline.workers, metrics.collect(engine))

    def describe(self) -> dict[str, Any]:
        links = [
            {"from": str(link.sender), "to": str(link.receiver), "transport": link.transport}
            for worker in self.workers
            if (link := worker.link)
        ]
        return {
            "id": self.replica,
            "epoch": self.epoch,
            "ready": self.trouble is None,
            "workers": [_describe(worker) for worker in self.workers],
            "links": links,
        }


def _describe(worker: WorkerInfo) -> dict[str, Any]:
    return {
        "name": str(worker.address),
        "role": worker.address.role,
        "node": worker.node,
        "host": worker.host,
        "pid": worker.pid,
        "device": worker.device,
        "layers": [worker.layers.start, worker.layers.stop] if worker.layers else None,
    }
