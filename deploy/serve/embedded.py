"""Starts a private Ray on loopback.

It contacts no other host, and leaves the user's Ray files alone.
"""

import atexit
import logging
import os
import secrets
import site
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from eyrie.cluster.errors import StartupError
from eyrie.cluster.tempdirs import PrivateTempDir
from eyrie.deploy import proxy

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # else the opt-out itself is reported
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else workers rebuild the environment from an index
    "RAY_AUTH_MODE": "token",  # any user of the machine can reach Ray's ports
}
# Ray's housekeeping shares cores with the model, and each interruption stalls a whole step.
_LIGHT = {
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill workers for other programs' memory
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",  # /metrics does not come from Ray
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
# On a busy machine, Ray's own limits end processes that are only slow to start.
_PATIENT = {
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "120000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
}
_TOO_BUSY = (
    " Ray allows its agents 15 s to start, and no setting changes that;"
    " if this machine is busy, try again"
)
_NO_DEPRECATIONS = "ignore:This API is deprecated"  # Serve's complaints about its own calls
_OBJECT_STORE_BYTES = 256 << 20  # only request bodies pass through it


@dataclass(frozen=True)
class RayAccess:
    address: str
    # None for the user's own cluster, which uses the user's credentials.
    token_path: str | None = None


def init() -> None:
    """Start a private Ray for this program, unless it already has one. It ends with the program."""
    if not _import_ray().is_initialized():
        stack = ExitStack()
        stack.enter_context(private_ray())
        atexit.register(stack.close)


@contextmanager
def private_ray() -> Iterator[RayAccess]:
    """When the context ends, every process of the cluster has ended and its files are gone."""
    others = set(psutil.Process().children())
    with PrivateTempDir() as folder:
        token_path = folder / "token"
        token_path.touch(0o600)
        token_path.write_text(secrets.token_hex(32))
        os.environ.update(_LIGHT | _PATIENT | proxy.ENVIRONMENT | dict(os.environ))
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # it would take two stages' lines for one
        ray = _import_ray(token_path)
        ours = None
        try:
            with _stand_in_home(folder) as real_home, _without_unused_services():
                context = ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    runtime_env={
                        "env_vars": {"HOME": real_home, "PYTHONWARNINGS": _NO_DEPRECATIONS}
                    },
                    _temp_dir=str(folder / "ray"),  # not `folder`: Ray opens this to all users
                )
        except Exception as error:
            hint = _TOO_BUSY if "timed out during startup" in str(error) else ""
            raise StartupError(f"Ray did not start: {error}{hint}") from error
        else:
            ours = set(psutil.Process().children()) - others
            yield RayAccess(context.address_info["gcs_address"], str(token_path))
        finally:
            _end(ray, set(psutil.Process().children()) - others if ours is None else ours)


def join_ray(access: RayAccess) -> None:
    """Connect this process to a cluster that is already running."""
    host, _, port = access.address.rpartition(":")
    if port.isdigit() and "://" not in host:
        try:  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except (OSError, OverflowError) as error:
            raise StartupError(f"no Ray cluster answers at {access.address}: {error}") from None
    ray = _import_ray(Path(access.token_path) if access.token_path else None)
    try:
        ray.init(access.address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise StartupError(f"cannot join the Ray cluster at {access.address}: {error}") from None


def _import_ray(token_path: Path | None = None) -> Any:
    """Import Ray. With a `token_path`, first set this process up for that private cluster."""
    if token_path:
        os.environ.update(_QUIET, RAY_AUTH_TOKEN_PATH=str(token_path))
        os.environ.pop("RAY_AUTH_TOKEN", None)  # it would win over the path

    import ray
    from ray._private import ray_constants

    if token_path:
        # Ray reads these when it is imported, which the program may have done already.
        ray_constants.ENABLE_RAY_CLUSTER = False
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        import_module("ray._raylet").AuthenticationTokenLoader.instance().reset_cache()
    return ray


@contextmanager
def _stand_in_home(folder: Path) -> Iterator[str]:
    """Ray's head probes cloud metadata addresses, whatever its settings, unless this file exists.

    The user's own copy must not be touched, so Ray's processes start with another home.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = str(Path.home())
    # Only this program's workers get the real home back. Those of a program that joins need these.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("XDG_CACHE_HOME", f"{real_home}/.cache")
    os.environ["HOME"] = str(folder)
    try:
        yield real_home
    finally:
        os.environ["HOME"] = real_home


@contextmanager
def _without_unused_services() -> Iterator[None]:
    """`ray.init` has no setting to leave out the autoscaler, or the dashboard's process."""
    node_class, names = (
        import_module("ray._private.node").Node,
        ("start_monitor", "start_api_server"),
    )
    originals = {name: getattr(node_class, name) for name in names}
    try:
        for name in names:
            setattr(node_class, name, lambda *arguments, **options: None)
        yield
    finally:
        for name, method in originals.items():
            setattr(node_class, name, method)


def _end(ray: Any, roots: set[psutil.Process]) -> None:
    """Ray stops its own daemons, but does not wait for the workers and agents below them."""
    processes = set(roots)
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            processes.update(root.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(processes), timeout=3)
