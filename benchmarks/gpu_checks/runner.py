"""Runs a section in processes of its own, so that a CUDA fault or a hang ends only that section."""

import faulthandler
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

_FORK = multiprocessing.get_context("fork")  # importing torch again would take seconds each time
_GRACE_S = 5  # a process that is stuck in the driver may not end even when it is killed


@dataclass(frozen=True)
class Peers:
    """One process's view of those in its section."""

    rank: int
    folder: Path  # shared, and removed when the section ends
    queues: Sequence[Sequence[SimpleQueue]]  # by sender, and then by receiver

    def gather(self, value: Any = None) -> list[Any]:
        """Every process's value, which must be small. It waits until all have called it."""
        for queue in self.queues[self.rank]:
            queue.put(value)
        return [sent[self.rank].get() for sent in self.queues]


def run_processes(jobs: Sequence[Callable[[Peers], None]], limit_s: float) -> str | None:
    """Returns how the section failed, if it did. The first process to fail ends the others."""
    if limit_s <= 0:
        return "FAILED: no time was left for it"
    deadline, queues = (
        time.monotonic() + limit_s,
        [[_FORK.SimpleQueue() for _ in jobs] for _ in jobs],
    )
    with tempfile.TemporaryDirectory() as folder:
        running = [
            _FORK.Process(target=_run, args=(job, Peers(rank, Path(folder), queues), limit_s))
            for rank, job in enumerate(jobs)
        ]
        for process in running:
            process.start()
        try:
            while running:
                ended = wait([each.sentinel for each in running], deadline - time.monotonic())
                if not ended:
                    return f"FAILED: it took over {limit_s:.0f} s"
                process = next(each for each in running if each.sentinel in ended)
                process.join()  # it has closed its files, so it is already ending
                if code := process.exitcode:
                    return f"FAILED by signal {-code}" if code < 0 else "FAILED"
                running.remove(process)
            return None
        finally:
            for process in running:
                process.kill()
                process.join(_GRACE_S)


def _run(job: Callable[[Peers], None], peers: Peers, limit_s: float) -> None:
    """After a crash, or just before the limit, the process shows where it was."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.98 * limit_s)
    job(peers)
