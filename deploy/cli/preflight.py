"""Refuses what cannot be served before Ray starts, and fetches the weights.

The replica does it all again. Here a failure takes seconds, and downloads show their progress.
"""

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

from eyrie.actors import process
from eyrie.cluster.errors import EyrieError, StartupError
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import Address
from eyrie.models.errors import CheckpointError


def preflight(settings: Settings) -> list[Address]:
    """Returns the workers that there will be.

    It runs in a child process: this one lives long, and would hold half a gigabyte of libraries.
    """
    if "torch" in sys.modules:  # there is nothing to save, and its threads make forking unsafe
        return _examine(settings)
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(settings, writer))
    child.start()
    writer.close()
    try:
        outcome: list[Address] | StartupError = reader.recv()
    except EOFError:
        child.join()
        advice = "; is memory short?" if child.exitcode == -signal.SIGKILL else ""
        raise StartupError(
            f"the check of {settings.target_name} ended with status {child.exitcode}{advice}"
        ) from None
    finally:
        child.kill()  # it may still be waiting for downloads
        child.join()
    if isinstance(outcome, StartupError):
        raise outcome
    return outcome


def _report(settings: Settings, parent: Connection) -> None:
    os.setsid()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    process.begin_loading()
    try:
        parent.send(_examine(settings))
    except (EyrieError, CheckpointError, OSError) as error:
        parent.send(StartupError(str(error)))


def _end_with_parent() -> None:
    """Kill this process group when the parent ends, so that no download is left running."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _examine(settings: Settings) -> list[Address]:
    from eyrie.actors.plan import PipelinePlan, check_cores

    if settings.ray_address is None:
        check_cores(settings)
    plan = PipelinePlan.validate(settings, _expected_gpus(settings))

    from eyrie.deploy.engine.inputs import InputProcessor

    InputProcessor(settings, plan)
    plan.target.fetch_weights()
    return plan.addresses


def _expected_gpus(settings: Settings) -> int:
    """The GPUs to plan for. If there may be any, only the replica can tell what fits in memory."""
    import torch

    if settings.ray_address:
        return settings.gpus_among(1)
    if (wanted := settings.gpus_among(present := torch.cuda.device_count())) > present:
        raise StartupError(f"--num-gpus is {wanted}, but torch finds {present} on this machine")
    return wanted
