"""Starts Eyrie or llama.cpp afresh on loopback, and stops it again."""

import os
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from threading import Timer

import psutil
from client import Server, fetch

PLAIN = "--num-speculative-tokens", "0"  # Eyrie without speculation
_MAX_SUSPENSION_S = 25  # Ray does not survive a minute


def run_eyrie(*flags: str) -> AbstractContextManager[Server]:
    return _run(Path(sys.executable).with_name("eyrie"), "serve", *flags)


def run_llama_cpp(
    program: Path, text: Path, vision: Path | None = None
) -> AbstractContextManager[Server]:
    """With a thread for each core that this process may use, and eight slots."""
    threads = str(min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0))))
    flags = "-t", threads, "-np", "8", "-c", "16384", "--no-webui"
    return _run(program, "-m", text, *(("--mmproj", vision) if vision else ()), *flags)


@contextmanager
def _run(*command: str | Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    command += "--host", "127.0.0.1", "--port", str(port)
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not come up:\n{log.read()}")
                time.sleep(0.25)
            yield Server(url, psutil.Process(process.pid), time.monotonic() - started)
        except OSError:
            log.seek(0)
            print(f"The log of {command[0]} ends:\n{log.read()[-2000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    try:
        fetch(f"{url}/health", timeout=120).close()
    except OSError:
        return False
    return True


def take_turns(work: Mapping[Server, Iterator[None]]) -> None:
    """Advance each server's generator in turn, while the other servers are suspended.

    A shared machine's speed drifts within a minute, so only figures from close in time compare.
    """
    unfinished, timers = deque(work), dict[Server, Timer]()

    def suspend(server: Server) -> None:
        server.suspend()
        timers[server] = Timer(_MAX_SUSPENSION_S, server.resume)
        timers[server].start()

    def resume(server: Server) -> None:
        timers.pop(server).cancel()
        server.resume()

    try:
        for server in work:
            suspend(server)
        while unfinished:
            resume(server := unfinished.popleft())
            with suppress(StopIteration):
                next(work[server])
                unfinished.append(server)
            suspend(server)
    finally:
        for server in list(timers):
            resume(server)
