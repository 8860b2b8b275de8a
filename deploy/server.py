"""`eyrie serve`: refuse early what cannot work, deploy, say how to use it, and clean up after."""

import logging
import os
import re
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import WorkerInfo
from eyrie.deploy import banner
from eyrie.deploy.discovery import APP_NAME, announce
from eyrie.deploy.embedded import RayAccess, join_ray, private_ray

if TYPE_CHECKING:
    from eyrie.actors.blueprint import Blueprint

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_server(settings: Settings) -> None:
    """Returns after Ctrl-C or SIGTERM."""
    started = time.monotonic()
    _catch_stop_signals()
    if settings.ray_address is None:  # on another cluster, Serve may already own the port
        _check_port(settings.host, settings.port)
    try:
        banner.say(f"Fetching and checking {settings.target_name}")
        blueprint = _check_model(settings)
        with ExitStack() as stack:
            banner.say("Starting Ray")
            access = stack.enter_context(_ray(settings))
            _catch_stop_signals()  # Ray has put in a handler of its own
            banner.say(f"Loading {', '.join(map(str, blueprint.addresses))}")
            workers = stack.enter_context(_deployment(settings))
            stack.enter_context(announce(access, settings.port))
            banner.say(banner.ready(settings, blueprint, workers, time.monotonic() - started))
            while True:
                time.sleep(3600)
    except KeyboardInterrupt:
        banner.say("Stopped")


def _catch_stop_signals() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        for each in _STOP_SIGNALS:  # a second one must not cut the clean-up short
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
            signal.signal(number, stop)


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(
            f"cannot listen on {host}:{port}: {reason}; choose another --port or --host"
        ) from None


def _check_model(settings: Settings) -> "Blueprint":
    """The replica does this again. Here a failure takes seconds, and downloads show progress."""
    from eyrie.actors.blueprint import Blueprint

    blueprint = Blueprint.draw(settings)

    from eyrie.deploy.admission import Admission

    Admission(settings, blueprint)
    return blueprint


@contextmanager
def _ray(settings: Settings) -> Iterator[RayAccess]:
    if settings.ray_address is None:
        with private_ray() as access:
            yield access
    else:
        access = RayAccess(settings.ray_address)
        join_ray(access)
        yield access


@contextmanager
def _deployment(settings: Settings) -> Iterator[Sequence[WorkerInfo]]:
    from ray import serve

    from eyrie.deploy.app import bind_replica

    # Failures reach the user as one line from here. The traces are in Ray's log files.
    logs = {"log_level": "CRITICAL", "enable_access_log": False}
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    try:
        try:
            http = {"host": settings.host, "port": settings.port}
            serve.start(http_options=http, logging_config=logs)
            handle = serve.run(bind_replica(settings), name=APP_NAME, logging_config=logs)
        except Exception as error:  # Serve reports a replica's failure as text, trace and all
            raise StartupError(_last_error(str(error))) from None
        yield handle.workers.remote().result()
    finally:
        if settings.ray_address:  # the cluster outlives this command, so leave nothing on it
            serve.delete(APP_NAME)


def _last_error(report: str) -> str:
    causes = re.findall(r"^[\w.]+(?:Error|Exception): (.+)$", report, re.MULTILINE)
    return str(causes[-1]) if causes else report
