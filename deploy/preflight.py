"""Refuses what cannot be served before Ray starts, and fetches the weights.

The replica does it all again. Here a failure takes seconds, and downloads show their progress.
"""

import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection

from eyrie.cluster import heap
from eyrie.cluster.errors import EyrieError, StartupError
from eyrie.cluster.scheduler import Limits
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import Address
from eyrie.models.errors import CheckpointError


@dataclass(frozen=True)
class Findings:
    """What the command has to tell of the blueprint, in terms that need no torch."""

    addresses: list[Address]
    limits: Limits
    max_model_len: int
    drafter: tuple[str, tuple[int, ...]] | None  # its name and taps


def preflight(settings: Settings) -> Findings:
    """In a child process: this one lives long, and would hold half a gigabyte of libraries."""
    if "torch" in sys.modules:  # there is nothing to save, and its threads make forking unsafe
        return _examine(settings)
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(settings, writer))
    child.start()
    writer.close()
    try:
        outcome: Findings | StartupError = reader.recv()
    except EOFError:
        child.join()
        advice = "; is memory short?" if child.exitcode == -signal.SIGKILL else ""
        raise StartupError(
            f"the check of {settings.target_name} ended with status {child.exitcode}{advice}"
        ) from None
    finally:
        child.kill()  # it may have downloads to wait for
        child.join()
    if isinstance(outcome, StartupError):
        raise outcome
    return outcome


def _report(settings: Settings, parent: Connection) -> None:
    os.setsid()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    heap.begin_loading()
    try:
        parent.send(_examine(settings))
    except (EyrieError, CheckpointError, OSError) as error:
        parent.send(StartupError(str(error)))


def _end_with_parent() -> None:
    """However that ends, no download is left running."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _examine(settings: Settings) -> Findings:
    from eyrie.actors.blueprint import Blueprint, check_cores

    if settings.ray_address is None:
        check_cores(settings)
    blueprint = Blueprint.sketch(settings)

    from eyrie.deploy.admission import Admission

    Admission(settings, blueprint)
    blueprint.target.fetch_weights()
    drafter = (blueprint.drafter.name, blueprint.drafter.boundaries) if blueprint.drafter else None
    return Findings(blueprint.addresses, blueprint.limits, blueprint.max_model_len, drafter)
