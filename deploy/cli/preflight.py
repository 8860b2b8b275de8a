"""Refuses what cannot be served before any worker starts.

The replica does it all again, but here a failure takes seconds. If the workers will run on this
machine's CPU, their weights are downloaded here too, while Ray starts.
"""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from socket import socket
from typing import NamedTuple

import psutil

from eyrie.actors import process
from eyrie.cluster.errors import EyrieError, SettingsError, StartupError
from eyrie.cluster.gpu_memory import gib
from eyrie.cluster.settings import Settings
from eyrie.cluster.tempdirs import PrivateTempDir
from eyrie.cluster.topology import Address
from eyrie.deploy.cli import banner
from eyrie.deploy.serve import fork_server
from eyrie.models.errors import CheckpointError


class Preflight(NamedTuple):
    addresses: list[Address]  # the workers that there will be
    has_gpus: bool
    fork_command: str | None = None  # starts a process from the fork server


@contextmanager
def preflight(settings: Settings) -> Iterator[Callable[[], Preflight]]:
    """Start the checks, and yield a function that waits for them.

    They run in a child process, so that this one holds no large library and can start Ray
    meanwhile. The child has then imported what every worker needs, and stays as the fork server.
    """
    if "torch" in sys.modules:  # there is nothing to save, and its threads make forking unsafe
        passed = _examine(settings)
        yield lambda: passed
        return
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    folder = PrivateTempDir()
    with writer, fork_server.listen(folder.path) as listener:
        child = context.Process(target=_examine_and_serve, args=(settings, writer, listener))
        child.start()
        command = fork_server.client_command(listener)

    def wait() -> Preflight:
        try:
            outcome: Preflight | StartupError = reader.recv()
        except EOFError:
            reason = "crashed, or was killed for lack of memory"
            outcome = StartupError(f"the check of {settings.target_name} {reason}")
        if isinstance(outcome, StartupError):
            raise outcome
        if outcome.has_gpus or settings.ray_address:
            _end(child)
            return outcome
        return outcome._replace(fork_command=command)

    try:
        yield wait
    finally:
        _end(child)
        folder.remove()


def _end(child: BaseProcess) -> None:
    """End the check, which may still be downloading, and the fork server with its forks."""
    processes = []
    with suppress(psutil.NoSuchProcess):
        processes = psutil.Process(child.pid).children(recursive=True) if child.is_alive() else []
    child.kill()
    child.join()
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def _examine_and_serve(settings: Settings, parent: Connection, listener: socket) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it writes to the terminal from the background
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    fork_server.preload()
    with parent:  # the check computes, which the server itself must not
        multiprocessing.get_context("fork").Process(target=_report, args=(settings, parent)).start()
    fork_server.serve(listener)


def _report(settings: Settings, parent: Connection) -> None:
    process.begin_loading()
    try:
        parent.send(_examine(settings))
    except SettingsError as error:
        parent.send(error)
    except (EyrieError, CheckpointError, OSError) as error:
        parent.send(StartupError(str(error)))
    except Exception as error:
        traceback.print_exc()
        parent.send(StartupError(f"the check of {settings.target_name} failed: {error!r}"))


def _end_with_parent() -> None:
    """Kill this process group when the parent ends, so that no download is left running."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _examine(settings: Settings) -> Preflight:
    from eyrie.actors.node_check import check_node
    from eyrie.actors.plan import PipelinePlan, check_cores

    if settings.ray_address is None:
        check_cores(settings)
    plan = PipelinePlan.validate(settings, _expected_gpus(settings))

    from eyrie.deploy.engine.inputs import InputProcessor

    InputProcessor(settings, plan)
    plan = plan.with_footprints()
    # Only a worker can measure a GPU, or a node of another cluster.
    if settings.ray_address is None and not plan.gpus:
        check_node(plan, plan.addresses, "this machine")
        plan.fetch_here(plan.addresses)
    elif settings.ray_address and (files := plan.weight_files(plan.addresses)):
        banner.say(
            f"Each node downloads what it lacks of {gib(sum(f.num_bytes for f in files))} of "
            "weights. The progress is in its Ray logs, in worker-*.out"
        )
    return Preflight(plan.addresses, bool(plan.gpus))


def _expected_gpus(settings: Settings) -> int:
    """The GPUs to plan for. If there may be any, only the replica can tell what fits in memory."""
    import torch

    if settings.ray_address:
        num_shards = settings.num_stages * settings.tensor_parallel_size
        return settings.gpus_among(settings.max_replicas * num_shards)
    if (wanted := settings.gpus_among(present := torch.cuda.device_count())) > present:
        raise StartupError(f"--num-gpus is {wanted}, but torch finds {present} on this machine")
    return wanted
