"""A server for one batch, in a child process that runs this module.

The child stops when its standard input closes, so it ends even if the batch is killed.
"""

import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from pydantic import SecretStr

from eyrie.cluster.errors import EyrieError, StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.cli.batch.sender import Server
from eyrie.deploy.cli.chat.connection import Connection
from eyrie.models.errors import CheckpointError

_HOST = "127.0.0.1"
_POLL_S = 0.2
_STOP_TIMEOUT_S = 30


@contextmanager
def own_server(settings: Settings) -> Iterator[Server]:
    """Its errors and downloads are shown until it is ready. Its log of requests is not."""
    if settings.ray_address:
        raise StartupError(
            "a batch starts a server only on this machine, so leave out --ray-address; "
            "for a cluster, run `eyrie deploy` and give --url"
        )
    port, key = _free_port(), secrets.token_hex(16)
    settings = settings.model_copy(update={"host": _HOST, "port": port, "api_key": SecretStr(key)})
    print(f"Starting a server for {settings.target_name}", file=sys.stderr)
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the batch, which then stops its server
        )

        def check_alive() -> None:
            if child.poll() is not None:
                raise EyrieError(f"the batch's server ended with status {child.returncode}")

        try:
            assert child.stdin
            pickle.dump(settings, child.stdin)
            child.stdin.flush()
            server = Server(f"http://{_HOST}:{port}", key, check_alive)
            _wait_until_ready(server, log.fileno())
            yield server
        finally:
            _stop(child)


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_until_ready(server: Server, log: int) -> None:
    num_shown = 0
    while True:
        time.sleep(_POLL_S)
        try:
            server.check_alive()
        finally:
            news = os.pread(log, 1 << 20, num_shown)
            num_shown += len(news)
            print(news.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        with suppress(EyrieError):
            Connection(server.url, server.api_key).find_model()
            return


def _stop(child: subprocess.Popen[bytes]) -> None:
    """What has not ended by the time limit, or by a second Ctrl-C, is killed."""
    processes = []
    with suppress(psutil.NoSuchProcess):
        if child.poll() is None:
            processes = psutil.Process(child.pid).children(recursive=True)
    try:
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_STOP_TIMEOUT_S)
    finally:
        child.kill()
        child.wait()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _serve() -> None:
    from eyrie.deploy.cli.serve import run_server

    def interrupt_when_input_closes() -> None:
        os.read(0, 1)  # not through sys.stdin, whose lock a fork would inherit
        os.kill(os.getpid(), signal.SIGINT)

    settings = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    threading.Thread(target=interrupt_when_input_closes, daemon=True).start()
    try:
        run_server(settings)
    except (EyrieError, CheckpointError, OSError) as error:
        sys.exit(f"eyrie serve: error: {error}")


if __name__ == "__main__":
    _serve()
