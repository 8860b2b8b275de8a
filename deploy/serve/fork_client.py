"""Stands in for Python: has `fork_server.py` run a script, and waits until that has ended.

    python -I -S fork_client.py SOCKET SCRIPT [ARGUMENT...]

It must start quickly, so it imports only the standard library.
"""

import json
import os
import socket
import sys
from pathlib import Path


def main(path: str, *arguments: str) -> None:
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(path):
            # The server has died, and a lost worker must still be replaced.
            os.execv(sys.executable, [sys.executable, *arguments])
        pipe, _held_until_exit = os.pipe()
        socket.send_fds(server, [b" "], [0, 1, 2, pipe])
        server.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        server.recv(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
