"""The body of a worker's Ray actor. It imports torch only after the actor has started."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import psutil
import ray

from eyrie.actors import process
from eyrie.cluster.endpoints import LinkEndpoint, Location, remove_folders
from eyrie.cluster.errors import StartupError, UnusableGpuError, WorkerLostError
from eyrie.cluster.gpu_memory import gib
from eyrie.cluster.messages import Halt, Message
from eyrie.cluster.topology import Address, Link, WorkerInfo

if TYPE_CHECKING:
    from eyrie.actors.drafter import DrafterWorker
    from eyrie.actors.plan import PipelinePlan
    from eyrie.actors.transport.examples import ExampleOutbox, InboxAddress
    from eyrie.actors.transport.shard_group import ShardGroup
    from eyrie.actors.worker import Tensors
    from eyrie.models.host_memory import Memory
    from eyrie.models.learning.drafter import LearningDrafter

# Encoding shares its cores with decoding, and yields to it without being starved.
_ENCODING_NICENESS = 5
_THREADS_BESIDE_A_GPU = 4  # for loading weights and preprocessing images


def find_location() -> Location:
    node, gpus = ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()
    return Location(node, ray.util.get_node_ip_address(), str(gpus[0]) if gpus else None)


class Stopwatch(ContextDecorator):
    """Counts the time during which any thread is inside it, including work that is under way."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._seconds, self._since, self._num_inside = 0.0, 0.0, 0

    def __enter__(self) -> None:
        self._advance(+1)

    def __exit__(self, *error: object) -> None:
        self._advance(-1)

    def read(self) -> float:
        return self._advance(0)

    def _advance(self, num_entering: int) -> float:
        with self._lock:
            now = self._clock()
            if self._num_inside:
                self._seconds += now - self._since
            self._since = now
            self._num_inside += num_entering
            return self._seconds


class EyrieWorker:
    """The calls are `start`, `fetch`, `load`, and in each epoch `listen`, `connect`, `serve`."""

    def __init__(self, address: Address, num_threads: int | None) -> None:
        self._address, self._location = address, find_location()
        self._busy_timer = Stopwatch()
        self._num_threads = num_threads or count_threads(self._location)
        self._outbox: ExampleOutbox | None = None
        self._group: ShardGroup | None = None
        process.begin_loading()
        if address.role == "encoder":
            process.lower_gpu_priority()

    def __repr__(self) -> str:
        return str(self._address)  # Ray labels the actor's log lines with this

    def beat(self) -> float:
        """The heartbeat, which has its own thread. Returns the seconds of work done so far."""
        return self._busy_timer.read()

    def start(self, plan: "PipelinePlan") -> Location:
        import torch

        from eyrie.models.backends.select import select_backend

        self._plan = plan
        if cores := plan.cores_of(self._address):
            os.sched_setaffinity(0, cores)  # this also applies to the threads that this one starts
        elif not plan.gpus:  # a stage's shards all compute at once
            self._num_threads = max(1, self._num_threads // len(plan.shards_of(self._address)))
        torch.set_num_threads(self._num_threads)  # under `ray up`, a worker would inherit 1
        if obstacle := select_backend(plan.device_config).obstacle():
            raise UnusableGpuError(f"the GPU at {self._location.host} cannot be used: {obstacle}")
        return self._location

    def replan(self, plan: "PipelinePlan") -> None:
        self._plan = plan

    def check_node(self, workers: Sequence[Address]) -> None:
        from eyrie.actors.node_check import check_node

        check_node(self._plan, workers, f"its node, {self._location.host},")

    def fetch(self) -> None:
        self._plan.fetch_here([self._address])

    def load(self) -> WorkerInfo:
        from eyrie.actors.factory import load_worker
        from eyrie.actors.transport.shard_group import ShardGroup

        plan, (node, host, gpu) = self._plan, self._location
        self._background = ThreadPoolExecutor(
            1, initializer=os.nice, initargs=(_ENCODING_NICENESS,)
        )
        if (num_shards := len(plan.shards_of(self._address))) > 1:
            self._group = ShardGroup(self._address, num_shards, plan.device_config.device)
        with self._explaining_lack_of_memory():
            self._worker, info = load_worker(
                plan, self._address, node, self._send, self._defer, self._group
            )
        process.end_loading()
        print("Loaded", flush=True)  # Ray forwards this to the driver
        # Ray shows each worker only its own GPU, so torch would call every one of them cuda:0.
        device = info.device if gpu is None else f"cuda:{gpu}"
        cores = plan.cores_of(self._address)
        return replace(info, device=device, cores=cores, host=host)

    def listen(self, key: bytes | None, earlier: Sequence[LinkEndpoint]) -> LinkEndpoint:
        from eyrie.actors.transport.links import Links

        remove_folders(earlier, self._location)
        device, inside = self._plan.device_config.device, ray.get_runtime_context().get_temp_dir()
        self._links = Links(self._address, self._location, device, key, inside)
        return self._links.endpoint

    def connect(self, endpoints: Mapping[Address, LinkEndpoint], links: Sequence[Link]) -> None:
        if self._group:
            self._group.join(endpoints[self._address.leader])
        self._links.connect(endpoints, links)

    def serve(self) -> str | None:
        """Handle messages until `Halt`. Returns the error if a link failed."""
        try:
            with self._explaining_lack_of_memory():
                while not isinstance((received := self._links.receive())[0], Halt):
                    with self._busy_timer:
                        self._worker.handle(*received)
                    # Otherwise its tensors would stay on the GPU while the next ones arrive.
                    del received
        except WorkerLostError as error:
            return str(error)
        finally:
            for follower in self._plan.followers_of(self._address):
                self._send(follower, Halt(), {})
        return None

    def unlink(self) -> None:
        """End the epoch. This returns only once all the work that was begun has finished."""
        self._background.submit(int).result()
        self._worker.forget()
        if hasattr(self, "_links"):
            self._links.close()
        if self._group and self._group.failed_to_join:  # other shards may think that they have
            raise WorkerLostError(f"the worker {self._address} has no group of shards")
        self._plan.device_config.synchronize()

    def measure(self) -> "Memory":
        return self._plan.device_config.memory()

    def count_own_bytes(self) -> int:
        """This process's memory, without the libraries that it shares with other processes."""
        memory = psutil.Process().memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def resize_kv(self, num_pages: int, num_states: int) -> None:
        with self._explaining_lack_of_memory():
            self._worker.resize_kv(num_pages, num_states)
        self._plan.device_config.release_cached_memory()

    def send_examples(self, to: "InboxAddress", open_requests: Collection[str]) -> None:
        """For a learning drafter. Like `swap_drafter`, it runs on a thread beside `serve`."""
        from eyrie.actors.transport.examples import ExampleOutbox

        if self._outbox and self._outbox.to != to:
            self._outbox.close()
            self._outbox = None
        if examples := self._learning_drafter().examples.take(open_requests):
            inside = ray.get_runtime_context().get_temp_dir()
            self._outbox = self._outbox or ExampleOutbox(to, self._location, inside)
            self._outbox.send(examples)

    def swap_drafter(self, tensors: "Tensors") -> None:
        self._learning_drafter().swap(tensors)

    def _learning_drafter(self) -> "LearningDrafter":
        return cast("LearningDrafter", cast("DrafterWorker", self._worker).drafter)

    def _send(self, to: Address, message: Message, tensors: "Tensors") -> None:
        self._links.send(to, message, tensors)

    def _defer(self, job: Callable[[], None]) -> None:
        self._background.submit(self._busy_timer(job))

    @contextmanager
    def _explaining_lack_of_memory(self) -> Iterator[None]:
        import torch

        try:
            yield
        except torch.OutOfMemoryError:
            total, used = self.measure()
            raise StartupError(
                f"its GPU ran out of memory, with {gib(used)} of {gib(total)} in use; lower "
                "--max-num-batched-tokens or the size of images (--mm-processor-kwargs), or use "
                "more GPUs with --pipeline-parallel-size or --tensor-parallel-size"
            ) from None


def count_threads(location: Location) -> int:
    (node,) = (node for node in ray.nodes() if node["NodeID"] == location.node)
    cores = _THREADS_BESIDE_A_GPU if location.gpu else psutil.cpu_count(logical=False) or 1
    cores = min(cores, int(node["Resources"].get("CPU", cores)), len(os.sched_getaffinity(0)))
    return max(1, cores)
