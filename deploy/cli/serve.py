"""`eyrie serve` and `eyrie deploy`: check the settings, deploy, and print how to use the server."""

import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.cli import banner
from eyrie.deploy.cli.preflight import preflight
from eyrie.deploy.serve.discovery import APP_NAME, announce
from eyrie.deploy.serve.embedded import RayAccess, join_ray, private_ray
from eyrie.deploy.serve.summary import Summary


def run_server(settings: Settings) -> None:
    """Returns after Ctrl-C or SIGTERM."""
    started = time.monotonic()
    _on_stop_signals(_leave)
    if settings.ray_address is None:  # on another cluster, Serve may already own the port
        _check_port(settings.host, settings.port)
    banner.say(f"Fetching and checking {settings.target_name}")
    try:
        with ExitStack() as stack:
            wait_for_checks = cache(stack.enter_context(preflight(settings)))
            if settings.ray_address:  # a cluster that is not ours is left alone until they pass
                wait_for_checks()
            _on_stop_signals(_unwind)
            banner.say("Starting Ray")
            access = stack.enter_context(_ray(settings))
            _on_stop_signals(_unwind)  # Ray has put in a handler of its own
            _start_serve(settings)
            addresses, _, fork_command = wait_for_checks()
            banner.say(f"Loading {', '.join(map(str, addresses))}")
            summary = stack.enter_context(_deployment(settings, fork_command))
            stack.enter_context(announce(access, settings.port))
            greeting = banner.ready(settings, summary, time.monotonic() - started)
            _serve_until_terminated(settings, greeting)
    except (KeyboardInterrupt, SystemExit):
        pass
    banner.say("Stopped")


def run_deploy(settings: Settings, num_nodes: int) -> None:
    """Returns once the cluster is serving, and leaves it running."""
    started = time.monotonic()
    settings = settings.model_copy(update={"ray_address": settings.ray_address or "auto"})
    banner.say(f"Fetching and checking {settings.target_name}")
    with preflight(settings) as wait_for_checks:
        addresses = wait_for_checks().addresses
    with _ray(settings):
        from eyrie.deploy.serve import rollout

        rollout.wait_for_nodes(num_nodes, settings.placement_timeout)
        banner.say(f"Loading {', '.join(map(str, addresses))}")
        rollout.start_serve(settings)
        summary = rollout.roll_out(settings)
    banner.say(banner.ready(settings, summary, time.monotonic() - started, stays=False))


class _Terminated(BaseException):
    pass


def _serve_until_terminated(settings: Settings, greeting: str) -> None:
    """On SIGTERM running requests finish. Ctrl-C, or a second signal, cuts them off."""
    from eyrie.deploy.serve import rollout

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, _unwind)
        raise _Terminated

    with suppress(_Terminated):
        signal.signal(signal.SIGTERM, terminate)
        banner.say(greeting)
        while True:
            time.sleep(3600)
    banner.say(f"Letting running requests finish, for up to {settings.drain_timeout:g} s")
    rollout.withdraw()
    _on_stop_signals(signal.SIG_IGN)


def _on_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, handler)


def _leave(*_: object) -> None:
    """Exit at once.

    There is nothing to clean up yet, and an exception would wait for a download.
    """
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


def _start_serve(settings: Settings) -> None:
    from eyrie.deploy.serve import rollout

    rollout.start_serve(settings)
    if rollout.is_deployed():
        raise StartupError(
            f"this cluster already serves an app named {APP_NAME!r}; `eyrie deploy` replaces it"
        )


@contextmanager
def _deployment(settings: Settings, fork_command: str | None) -> Iterator[Summary]:
    from eyrie.deploy.serve import rollout

    try:
        yield rollout.roll_out(settings, fork_command)
    finally:
        if settings.ray_address:  # the cluster outlives this command, so leave nothing on it
            rollout.withdraw()
