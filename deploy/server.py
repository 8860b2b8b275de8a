"""`eyrie serve`: refuse early what cannot work, deploy, say how to use it, and clean up after."""

import logging
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy import banner
from eyrie.deploy.discovery import APP_NAME, announce
from eyrie.deploy.embedded import RayAccess, join_ray, private_ray
from eyrie.deploy.preflight import preflight


def run_server(settings: Settings) -> None:
    """Returns after Ctrl-C or SIGTERM."""
    started = time.monotonic()
    _on_stop_signals(_leave)
    if settings.ray_address is None:  # on another cluster, Serve may already own the port
        _check_port(settings.host, settings.port)
    banner.say(f"Fetching and checking {settings.target_name}")
    addresses = preflight(settings)
    try:
        with ExitStack() as stack:
            _on_stop_signals(_unwind)
            banner.say("Starting Ray")
            access = stack.enter_context(_ray(settings))
            _on_stop_signals(_unwind)  # Ray has put in a handler of its own
            banner.say(f"Loading {', '.join(map(str, addresses))}")
            summary = stack.enter_context(_deployment(settings))
            stack.enter_context(announce(access, settings.port))
            banner.say(banner.ready(settings, summary, time.monotonic() - started))
            while True:
                time.sleep(3600)
    except (KeyboardInterrupt, SystemExit):
        banner.say("Stopped")


def _on_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, handler)


def _leave(*_: object) -> None:
    """There is nothing to clean up yet, and an exception would wait for a download to end."""
    os._exit(0)


def _unwind(*_: object) -> None:
    _on_stop_signals(signal.SIG_IGN)  # a second signal must not cut the clean-up short
    raise KeyboardInterrupt


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code) if code > 0 else "no such host"
        raise StartupError(
            f"cannot listen on {host}:{port}: {reason}; choose another --port or --host"
        ) from None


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
def _deployment(settings: Settings) -> Iterator[banner.Summary]:
    from ray import serve

    from eyrie.deploy.app import bind_replica

    # Failures reach the user as one line from here. The traces are in Ray's log files.
    logs = {"log_level": "CRITICAL", "enable_access_log": False}
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    with _in_one_line():
        serve.start(
            http_options={"host": settings.host, "port": settings.port}, logging_config=logs
        )
        _check_serve_is_free(settings)
    try:
        with _in_one_line():
            try:
                handle = serve.run(bind_replica(settings), name=APP_NAME, logging_config=logs)
            except RuntimeError as error:  # which says only that the replica failed, and not why
                app = serve.status().applications.get(APP_NAME)
                reports = [status.message for status in app.deployments.values()] if app else []
                raise StartupError("\n".join([str(error), *reports])) from None
            summary = handle.summarise.remote().result()
        yield summary
    finally:
        if settings.ray_address:  # the cluster outlives this command, so leave nothing on it
            serve.delete(APP_NAME)


def _check_serve_is_free(settings: Settings) -> None:
    """A Serve that was already running keeps its own address, and would let us replace an app."""
    from ray import serve

    client = serve.context._get_global_client()
    assert client is not None
    http = client.http_config
    if (http.host, http.port) != (settings.host, settings.port):
        raise StartupError(
            f"Serve already listens on {http.host}:{http.port} in this cluster; "
            "give those as --host and --port"
        )
    if APP_NAME in serve.status().applications:
        raise StartupError(f"this cluster already serves an app named {APP_NAME!r}")


@contextmanager
def _in_one_line() -> Iterator[None]:
    """Serve reports a replica's failure as text, trace and all."""
    try:
        yield
    except Exception as error:
        causes = re.findall(r"^[\w.]+(?:Error|Exception): (.+)$", str(error), re.MULTILINE)
        raise StartupError(causes[-1] if causes else str(error)) from None
