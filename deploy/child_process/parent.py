"""Starts a child process, and calls it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from eyrie.deploy.child_process.messages import PipeMessage, read_message, write_message

# Each thread of numpy's would take its buffers out of the memory limit.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class ChildEndedError(Exception):
    """A child that runs out of memory crashes in many ways, so only its time can be told apart."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(f"the child process ended with status {exit_code}")
        self.is_out_of_time = exit_code == -signal.SIGPROF


class ChildProcess:
    """The child exits when its input closes, and therefore when the server does."""

    def __init__(self, module: str, max_bytes: int, *arguments: str) -> None:
        """`module` is a program that calls `child.serve`. `arguments` start at its `argv[2]`."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(max_bytes), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # a terminal's Ctrl-C is for the server alone
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, request: bytes, max_cpu_seconds: float) -> PipeMessage:
        """Call it in a thread."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            write_message(self._process.stdin, PipeMessage(request, max_cpu_seconds))
        if (reply := read_message(self._process.stdout)) is None:
            raise ChildEndedError(self._process.wait())
        return reply

    def kill(self) -> None:
        """Ends a `call` that another thread is waiting in."""
        self._process.kill()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
