"""A real `eyrie serve` in a process group of its own, as a shell would start it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

import eyrie

EYRIE = Path(sys.executable).with_name("eyrie")
PHOTOS = Path(__file__).parents[2] / "benchmarks" / "photos"
KEY = "test-key"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read_metrics(text):
    families = text_string_to_metric_families(text)
    return {s.name.removeprefix("eyrie:"): s.value for f in families for s in f.samples}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Endpoint:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def get(self, route):
        request = urllib.request.Request(self.url + route, None, {"Authorization": f"Bearer {KEY}"})
        with _direct.open(request, timeout=60) as response:
            return response.read().decode()

    def health(self):
        try:
            return _direct.open(f"{self.url}/health", timeout=60).status
        except urllib.error.HTTPError as error:
            return error.code

    def metrics(self):
        return read_metrics(self.get("/metrics"))

    def replicas(self):
        return json.loads(self.get("/cluster"))["replicas"]

    def workers(self):
        return self.replicas()[0]["workers"]

    def send(self, body):
        """Post a chat request, and return its open socket."""
        content = json.dumps(body).encode()
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
            f"Content-Length: {len(content)}\r\n\r\n"
        )
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(head.encode() + content)
        return connection


class Server(Endpoint):
    def __init__(self, folder, *arguments, environment=None):
        super().__init__()
        self._log = folder / "server.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [EYRIE, "serve", *arguments, "--port", str(self.port), "--api-key", KEY],
                cwd=folder,
                env=os.environ | (environment or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop(signal.SIGTERM)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.log or self.process.poll() is not None, 600)
        assert text in self.log

    def wait_until_ready(self):
        self.wait_for("curl")

    @contextmanager
    def client(self):
        """Joins the server's Ray cluster, and leaves it afterwards."""
        client = eyrie.Client.connect(port=self.port)
        try:
            yield client
        finally:
            sys.modules["ray"].shutdown()

    def processes(self):
        process = psutil.Process(self.process.pid)
        return [process, *process.children(recursive=True)]

    def stop(self, number):
        """A terminal sends Ctrl-C to the whole group; a supervisor signals one process."""
        (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)
        return self.process.wait(60)
