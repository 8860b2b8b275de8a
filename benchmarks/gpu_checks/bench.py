"""What a section's process works with: its device, its sizes, and ways to time and to report."""

import gc
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import NamedTuple, TypeVar

import torch
from triton.testing import do_bench

from eyrie.models.backends.triton.cuda_graphs import GraphCapturer
from gpu_checks.runner import Peers

T = TypeVar("T")
Work = Callable[[], object]
_NUM_WARM_UPS, _MIN_RUNS, _MAX_RUNS, _ENOUGH_S = 2, 3, 50, 0.4


class Sizes(NamedTuple):
    """In tokens, but for `num_streams`."""

    short_context: int
    long_context: int
    chunk: int
    page: int
    num_streams: int


class Bench:
    def __init__(self, device: str, peers: Peers) -> None:
        self.on_gpu, self.has_failed = device == "cuda", False
        self.device = torch.device(self.pick("cuda:0", "cpu"))
        self.dtype = self.pick(torch.bfloat16, torch.float32)  # the interpreter lacks bfloat16
        self.sizes = self.pick(Sizes(512, 32768, 2048, 16, 64), Sizes(8, 24, 8, 4, 2))
        self.rank, self.folder, self.gather = peers.rank, peers.folder, peers.gather

    def pick(self, real: T, toy: T) -> T:
        return real if self.on_gpu else toy

    def note(self, name: str, value: object) -> None:
        print(f"        {name}: {value}", flush=True)

    def require(self, name: str, holds: bool, detail: str = "") -> None:
        self.has_failed |= not holds
        print(f"  {'ok' if holds else 'FAIL':<6}{name}{detail and ': '}{detail}", flush=True)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """An exception fails the section, which goes on unless CUDA is no longer usable."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.require(name, False, type(error).__name__)
            self.synchronize()

    def time(self, name: str, work: Work) -> float | None:
        """The median milliseconds by the host's clock, which counts the launches too."""
        if not self.on_gpu:
            return self._run_once(name, work)
        for _ in range(_NUM_WARM_UPS):
            work()
        times: list[float] = []
        while len(times) < _MIN_RUNS or (len(times) < _MAX_RUNS and sum(times) < _ENOUGH_S):
            times.append(self.seconds(work))
        return self.note_time(name, 1000 * statistics.median(times))

    def time_kernels(self, name: str, work: Work) -> float | None:
        """The median milliseconds by the GPU's clock: from a CUDA graph, with a cold cache."""
        if not self.on_gpu:
            return self._run_once(name, work)
        replay = GraphCapturer(self.device).capture(work)
        return self.note_time(name, do_bench(replay, warmup=5, rep=20, return_mode="median"))

    def seconds(self, work: Work) -> float:
        self.synchronize()
        started = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - started

    def note_time(self, name: str, milliseconds: float) -> float | None:
        self.note(name, f"{milliseconds:.3f} ms" if self.on_gpu else "ran")
        return milliseconds if self.on_gpu else None

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()

    def free_memory(self) -> None:
        """A stage refers to itself through its graphs, so only a collection frees it."""
        gc.collect()
        torch.cuda.empty_cache()

    def take_own_gpu(self) -> bool:
        """Prepare for NCCL, before CUDA starts. Returns False if the processes must share a GPU."""
        if not self.on_gpu:
            return True
        os.environ.setdefault("NCCL_DEBUG", "WARN")  # torch's error leaves the cause to this log
        if (count := torch.cuda.device_count()) > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            ids = visible.split(",") if visible else range(count)
            os.environ["CUDA_VISIBLE_DEVICES"] = str(ids[self.rank])  # as Ray sets it
            return True
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{self.rank}", NCCL_NET="Socket")
        if self.rank == 0:
            self.note("NCCL", "over loopback on one GPU, which shows nothing of its speed")
        return False

    def _run_once(self, name: str, work: Work) -> None:
        work()
        self.note_time(name, 0)


def run_on_bench(process: Callable[[Bench], None], device: str, peers: Peers) -> None:
    gc.freeze()  # else each collection would walk through all of torch and transformers
    bench = Bench(device, peers)
    torch.set_num_threads(bench.pick(4, 1))
    with torch.inference_mode():
        process(bench)
    sys.exit(bench.has_failed)


def describe_machine(bench: Bench) -> None:
    for package in "torch", "triton", "transformers":
        bench.note(package, version(package))
    if bench.on_gpu:
        gpu = torch.cuda.get_device_properties(bench.device)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        bench.note("GPU", f"{torch.cuda.device_count()} x {gpu.name}, {memory}")
