"""The workers of a pipeline, the split of layers among stages, and the `Pipeline` interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise, starmap
from typing import Literal, NamedTuple, Protocol

from eyrie.cluster.errors import StartupError
from eyrie.cluster.messages import Batch, Command, Result


class Address(NamedTuple):
    role: Literal["coordinator", "encoder", "stage", "drafter", "learner"]
    rank: int = 0
    shard: int = 0  # of a stage, under tensor parallelism

    @property
    def leader(self) -> "Address":
        """Shard 0, through which the other workers reach the whole stage."""
        return self._replace(shard=0)

    def __str__(self) -> str:
        name = f"{self.role}-{self.rank}" if self.rank or self.role == "stage" else self.role
        return f"{name}.{self.shard}" if self.shard else name


COORDINATOR = Address("coordinator")
ENCODER = Address("encoder")
FIRST_STAGE = Address("stage", 0)
DRAFTER = Address("drafter")
LEARNER = Address("learner")  # no part of a pipeline, since all the replicas share one

Transport = Literal["socket", "cuda-ipc", "nccl", "gloo"]


class Link(NamedTuple):
    """The connection over which one worker sends tensors to the next."""

    sender: Address
    receiver: Address
    transport: Transport

    def __str__(self) -> str:
        return f"{self.sender} to {self.receiver}"


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker reports once it has loaded."""

    address: Address
    node: str
    pid: int
    device: str
    layers: range | None = None
    takes_image_embeddings: bool = False  # drafters only
    cores: frozenset[int] | None = None  # the CPU cores that it is pinned to
    kernels: str = ""  # its backend and precision, in words
    host: str | None = None  # its node's address
    link: Link | None = None  # to the next worker
    num_shards: int = 1  # of its stage


class WorkerStats(NamedTuple):
    busy_s: float  # since the worker's process began
    num_restarts: int


class Pipeline(Protocol):
    """A set of loaded workers. Commands to one worker arrive in the order that they were sent."""

    workers: Sequence[WorkerInfo]

    @property
    def worker_stats(self) -> Mapping[Address, WorkerStats]: ...

    @property
    def is_downloading(self) -> bool:
        """Whether a new worker is fetching weights that its node lacks."""

    def send(self, command: Command) -> None: ...

    async def receive(self) -> Result:
        """The next result from any worker. Raises `WorkerLostError` once a worker has ended."""

    async def recover(self, timeout_s: Mapping[Address, float]) -> None:
        """Begin a new epoch, in which no earlier message arrives and no worker caches anything.

        Workers that are lost, or still busy after their `timeout_s`, are replaced, and so are the
        other shards of their stages.
        `WorkerLostError` means that another worker was lost meanwhile. `StartupError` means that a
        retry would fail too.
        """

    def close(self) -> None: ...


def destination(command: Command) -> Address:
    return FIRST_STAGE if isinstance(command, Batch) else Address("encoder", command.encoder)


def balance_stages(
    layer_sizes: Sequence[int], num_stages: int, last_cut: int | None = None
) -> list[int]:
    """Each stage's number of layers, such that the largest stage is smallest, and then the next.

    `last_cut` is the last layer that may begin a stage, if later layers share its KV.
    """
    num_layers, totals = len(layer_sizes), [0, *accumulate(layer_sizes)]
    if num_stages > num_layers:
        raise StartupError(
            f"--pipeline-parallel-size is {num_stages}, but the model has only {num_layers} layers"
        )
    latest = num_layers - 1 if last_cut is None else last_cut
    if num_stages > latest + 1:
        raise StartupError(
            f"--pipeline-parallel-size is {num_stages}, but {_kept_together(latest, num_layers)}, "
            f"so the model can have at most {latest + 1} stages"
        )

    @cache
    def best(first: int, count: int) -> tuple[list[int], list[int]]:
        """The weights (most first) and lengths of `count` stages from layer `first` on."""
        if count == 1:
            return [totals[-1] - totals[first]], [num_layers - first]
        options = []
        for stop in range(first + 1, latest - count + 3):
            weights, sizes = best(stop, count - 1)
            weights = sorted([totals[stop] - totals[first], *weights], reverse=True)
            options.append((weights, [stop - first, *sizes]))
        return min(options)

    return best(0, num_stages)[1]


def split_layers(
    num_layers: int, sizes: Sequence[int], last_cut: int | None = None
) -> tuple[range, ...]:
    if sum(sizes) != num_layers:
        raise StartupError(
            f"--stage-layers adds up to {sum(sizes)} layers, but the model has {num_layers}"
        )
    if last_cut is not None and sizes[-1] < num_layers - last_cut:
        raise StartupError(
            f"--stage-layers gives the last stage {sizes[-1]} layers, but "
            f"{_kept_together(last_cut, num_layers)}; give it {num_layers - last_cut} or more"
        )
    return tuple(starmap(range, pairwise([0, *accumulate(sizes)])))


def _kept_together(last_cut: int, num_layers: int) -> str:
    return f"layers {last_cut} to {num_layers - 1} share their KV and must be on one stage"


def count_stage_devices(workers: Sequence[WorkerInfo]) -> int:
    """The number of batches that the stages can work on at once.

    A drafter's own device does not count. Its step is short, and to keep it busy with a second
    batch the stages would have to read their weights twice for the same requests.
    """
    leaders = (w for w in workers if w.address.role == "stage" and not w.address.shard)
    return len({(w.node, w.device, w.cores) for w in leaders})
