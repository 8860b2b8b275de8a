"""Who is in a pipeline, what each holds, and what the coordinator needs of the whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

from eyrie.cluster.errors import StartupError
from eyrie.cluster.messages import Batch, Order, Report


class Address(NamedTuple):
    role: Literal["coordinator", "encoder", "stage", "drafter"]
    rank: int = 0

    def __str__(self) -> str:
        return f"stage-{self.rank}" if self.role == "stage" else self.role


COORDINATOR = Address("coordinator")
ENCODER = Address("encoder")
FIRST_STAGE = Address("stage", 0)
DRAFTER = Address("drafter")


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker reports once it has loaded."""

    address: Address
    node: str
    pid: int
    device: str
    layers: range | None = None
    takes_image_rows: bool = False  # drafters only


class Pipeline(Protocol):
    """A set of loaded workers. Orders to one worker arrive in the order they were sent."""

    workers: Sequence[WorkerInfo]

    def send(self, order: Order) -> None: ...

    async def receive(self) -> Report:
        """The next report from any worker. Raises `WorkerLostError` once one has ended."""

    def close(self) -> None: ...


def destination(order: Order) -> Address:
    return FIRST_STAGE if isinstance(order, Batch) else ENCODER


def split_layers(num_layers: int, num_stages: int) -> tuple[range, ...]:
    """Even shares. Any spare layers go to the first stages, since the last also runs the head."""
    if num_stages > num_layers:
        raise StartupError(
            f"--pipeline-parallel-size is {num_stages}, but the model has only {num_layers} layers"
        )
    share, spare = divmod(num_layers, num_stages)
    cuts = [stage * share + min(stage, spare) for stage in range(num_stages + 1)]
    return tuple(range(first, stop) for first, stop in pairwise(cuts))


def count_ring_devices(workers: Sequence[WorkerInfo]) -> int:
    """How many batches can be worked on at once. Workers that share a device only take turns."""
    return len({(worker.node, worker.device) for worker in workers if worker.address != ENCODER})
