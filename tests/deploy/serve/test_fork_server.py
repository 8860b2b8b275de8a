"""The fork server and its client, without Ray."""

import os
import shlex
import signal
import subprocess
import sys

import psutil

from eyrie.cluster.tempdirs import PrivateTempDir
from tests.kit.server import is_alive, wait_until

SERVER = """
import pathlib, sys
from eyrie.deploy.serve import fork_server
listener = fork_server.listen(pathlib.Path(sys.argv[1]))
print(fork_server.client_command(listener), flush=True)
fork_server.serve(listener)
"""
SCRIPT = """
import os, sys
print(os.getpid(), os.getppid(), os.getcwd(), os.environ["GREETING"], *sys.argv[1:], flush=True)
sys.stdin.readline()
"""


def test_a_script_runs_in_a_fork_that_ends_with_its_client_and_outlives_the_server(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def start():
        environment = os.environ | {"GREETING": "hello"}
        client = subprocess.Popen(
            [*command, "script.py", "a"], cwd=tmp_path, env=environment, **pipes
        )
        pid, parent, *seen = client.stdout.readline().split()
        assert seen == [str(tmp_path), "hello", "a"]
        return client, psutil.Process(int(pid)), int(parent)

    with (
        PrivateTempDir() as folder,
        psutil.Popen([sys.executable, "-c", SERVER, folder], **pipes) as server,
    ):
        try:
            command = shlex.split(server.stdout.readline())
            (client, fork, parent), (other_client, other_fork, _) = start(), start()
            assert parent == server.pid
            fork.send_signal(signal.SIGSTOP)
            client.kill()
            wait_until(lambda: not is_alive(fork))
        finally:
            server.kill()
        server.wait()
        assert is_alive(other_fork)
        other_client.communicate("\n", timeout=30)

        client, process, _ = start()  # with no server, the client becomes Python
        assert process.pid == client.pid
        client.communicate("\n", timeout=30)
