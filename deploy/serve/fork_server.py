"""Starts the replica and its workers as forks of one process that has imported their libraries.

Importing torch and transformers takes each process seconds, and a third of a gigabyte that it
cannot share. A fork has them at once, in shared pages. Ray starts `fork_client.py` in place of
Python, and that hands its arguments, environment and standard streams to this server.

Only `eyrie serve` on CPUs uses it. A fork cannot use CUDA once its parent has asked about GPUs,
which an import may do.
"""

import fcntl
import gc
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import traceback
from importlib import import_module
from itertools import dropwhile
from pathlib import Path
from typing import NoReturn

from setproctitle import setproctitle

from eyrie.actors.process import SHORT_SPIN
from eyrie.deploy.serve import fork_client

# Not Ray, which reads each process's own environment as it is imported.
_PRELOADED = (
    "eyrie.actors.factory",
    "eyrie.deploy.api.routes",
    "transformers.modeling_utils",
    "transformers.models.auto.processing_auto",
)


def listen(folder: Path) -> socket.socket:
    """The folder must be private, since whoever can connect can run any script."""
    return socket.create_server(str(folder / "forks"), family=socket.AF_UNIX)


def client_command(listener: socket.socket) -> str:
    """The `py_executable` of a Ray runtime environment."""
    return shlex.join([sys.executable, "-I", "-S", fork_client.__file__, listener.getsockname()])


def preload() -> None:
    """Nothing may compute in this process, since a fork would lack OpenMP's threads."""
    os.environ.update(SHORT_SPIN)
    gc.disable()
    for module in _PRELOADED:
        import_module(module)
    gc.collect()
    gc.freeze()  # a collection in a fork would write to every object, and so copy its page
    gc.enable()


def serve(listener: socket.socket) -> NoReturn:
    import torch
    from huggingface_hub.utils.tqdm import disable_progress_bars

    torch.set_num_threads(1)  # as Ray would set it; a worker chooses its own number
    disable_progress_bars()  # the forks write to logs
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps them
    while True:
        connection, _ = listener.accept()
        with connection:
            if os.fork() == 0:
                listener.close()
                try:
                    _run_for(connection)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)


def _run_for(client: socket.socket) -> None:
    os.setpgid(0, 0)  # Ray ends a worker's whole process group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, (*streams, pipe), _, _ = socket.recv_fds(client, 1, 4)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Nothing is written to the pipe. Its only event is the client's death, which kills this too.
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    arguments, environment, folder = json.loads(client.makefile("rb").readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = list(dropwhile(lambda word: word.startswith("-"), arguments))  # options such as -s
    # Ray's own `setproctitle` has no effect once `eyrie serve` has hidden an API key in its title.
    vars(import_module("ray._raylet"))["setproctitle"] = setproctitle
    runpy.run_path(sys.argv[0], run_name="__main__")
