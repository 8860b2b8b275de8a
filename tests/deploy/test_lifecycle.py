"""Starting and stopping a private Ray, on the tiny model. Each test needs a cluster of its own."""

import json
import os
import shutil
import signal
import site
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from eyrie.cluster.scratch import list_scratch_folders
from tests.kit.server import Server, is_alive, wait_until
from tests.kit.tiny import WIDE

pytestmark = pytest.mark.ray

# Python runs this in every process of the cluster. It stops an outside contact, and notes it.
NETWORK_GUARD = """
import sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(__file__ + ".contacts", "a") as contacts:
            print(event, host, sys.argv[0], file=contacts)
        raise OSError("outside contact")

sys.addaudithook(guard)
with open(__file__ + ".guarded", "a") as guarded:
    print(sys.orig_argv, file=guarded)
"""


@pytest.fixture
def environment(tmp_path):
    """Afterwards, checks that the cluster contacted nobody and left no file behind."""
    home, guard = tmp_path / "home", tmp_path / "sitecustomize.py"
    home.mkdir()
    guard.write_text(NETWORK_GUARD)
    scratch = set(list_scratch_folders())
    yield {"HOME": str(home), "PYTHONPATH": str(tmp_path), "PYTHONUSERBASE": site.getuserbase()}
    assert "dashboard.py" in Path(f"{guard}.guarded").read_text()  # the process that would probe
    contacts = Path(f"{guard}.contacts")
    assert not contacts.exists(), contacts.read_text()
    assert [path for path in home.rglob("*") if "ray" in path.name] == []
    assert set(list_scratch_folders()) <= scratch


def test_ctrl_c_leaves_no_process_behind(tmp_path, vision_model, environment):
    with Server(tmp_path, vision_model, environment=environment) as server:
        server.wait_until_ready()
        family = server.family()
        assert server.stop(signal.SIGINT) == 0
    assert [process for process in family if is_alive(process)] == []
    assert "Traceback" not in server.log


def test_sigterm_while_loading_leaves_no_process_behind(tmp_path, vision_model, environment):
    with Server(tmp_path, vision_model, environment=environment) as server:
        server.wait_for("Loading")
        wait_until(lambda: any("ServeRepli" in p.name() for p in server.family() if is_alive(p)))
        family = server.family()
        assert server.stop(signal.SIGTERM) == 0
    assert [process for process in family if is_alive(process)] == []
    assert "Traceback" not in server.log


def test_a_worker_that_cannot_load_ends_in_one_line(tmp_path, vision_model, drafter, environment):
    doomed = shutil.copytree(drafter, tmp_path / "drafter")
    with Server(tmp_path, vision_model, "--drafter", doomed, environment=environment) as server:
        server.wait_for("Starting Ray")  # the early checks have passed
        (doomed / "model.safetensors").unlink()
        assert server.process.wait(300) == 1
    assert "has no weights" in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


PROGRAM = """
import json, os, signal, sys

import psutil
from ray import serve  # before eyrie.init, as programs do

import eyrie

model, drafter, picture = sys.argv[1:]
eyrie.init()
serve.start(proxy_location="Disabled")
config = {"model": model, "drafter": drafter, "pipeline_parallel_size": 3}
handle = serve.run(eyrie.build_app(config))
client = eyrie.Client(handle)
result = {"ids": client.chat("?", images=[picture], temperature=0, max_tokens=12).token_ids}

pieces = client.stream("Hi", max_tokens=500, ignore_eos=True)
stage = handle.workers.remote().result()[2].pid
next(pieces)
os.kill(stage, signal.SIGKILL)
try:
    list(pieces)
except eyrie.EyrieError as error:
    result["error"] = [error.status, str(error)]
result["pids"] = [child.pid for child in psutil.Process().children(recursive=True)]
json.dump(result, open("result.json", "w"))
"""


def test_a_program_deploys_eyrie_itself_and_hears_of_a_lost_worker(
    tmp_path, vision_model, drafter, oracle, environment
):
    (tmp_path / "wide.png").write_bytes(WIDE)
    command = [sys.executable, "-c", PROGRAM, vision_model, drafter, "wide.png"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment, check=True, timeout=600)
    result = json.loads((tmp_path / "result.json").read_text())
    oracle.assert_greedy((WIDE, "?"), 12, result["ids"])
    assert result["error"][0] == 503
    assert result["error"][1].startswith("the worker stage-1 ended")
    left = [psutil.Process(pid) for pid in result["pids"] if psutil.pid_exists(pid)]
    assert [process for process in left if is_alive(process)] == []
