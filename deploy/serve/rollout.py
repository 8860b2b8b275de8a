"""Deploys the application on a Ray cluster that this process has joined, and removes it again."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray import serve

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.serve.app import bind_replica, find_http_address
from eyrie.deploy.serve.discovery import APP_NAME
from eyrie.deploy.serve.summary import Summary

# Failures reach the user as one line from here. The traces are in Ray's log files.
_LOGS = {"log_level": "CRITICAL", "enable_access_log": False}
_POLL_S = 0.2


def wait_for_nodes(count: int, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while (num_alive := sum(node["Alive"] for node in ray.nodes())) < count:
        if time.monotonic() > deadline:
            raise StartupError(
                f"--wait-for-nodes is {count}, but after {timeout_s:g} s (--placement-timeout) "
                f"the Ray cluster has {num_alive}"
            )
        time.sleep(_POLL_S)


def start_serve(settings: Settings) -> None:
    """A Serve that was already running keeps its own address."""
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    with _in_one_line():
        address = {"host": settings.host, "port": settings.port}
        serve.start(http_options=address, logging_config=_LOGS)
    host, port = find_http_address()
    if (host, port) != (settings.host, settings.port):
        raise StartupError(
            f"Serve already listens on {host}:{port} in this cluster; "
            "give those as --host and --port"
        )


def is_deployed() -> bool:
    return APP_NAME in serve.status().applications


def roll_out(settings: Settings, py_executable: str | None = None) -> Summary:
    """This replaces any earlier deployment, whose running requests are left to finish."""
    with _in_one_line():
        try:
            replica = bind_replica(settings, py_executable, logs_summary=bool(settings.ray_address))
            handle = serve.run(replica, name=APP_NAME, logging_config=_LOGS)
        except RuntimeError as error:  # this error says only that the replica failed, and not why
            app = serve.status().applications.get(APP_NAME)
            reports = [status.message for status in app.deployments.values()] if app else []
            raise StartupError("\n".join([str(error), *reports])) from None
        summary: Summary = handle.summarise.remote().result()
    return summary


def withdraw() -> None:
    """Returns once running requests have finished, or `drain_timeout` has passed."""
    serve.delete(APP_NAME, _blocking=False)  # its own wait gives up after a minute
    while is_deployed():
        time.sleep(_POLL_S)


@contextmanager
def _in_one_line() -> Iterator[None]:
    """Reduce Serve's report of a replica's failure, which includes a traceback, to its cause."""
    try:
        yield
    except Exception as error:
        causes = re.findall(r"^[\w.]+(?:Error|Exception): (.+)$", str(error), re.MULTILINE)
        raise StartupError(causes[-1] if causes else str(error)) from None
