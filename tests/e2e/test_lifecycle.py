"""Starting and stopping a private Ray, on the tiny model. Each test needs a cluster of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import openai
import psutil
import pytest

from tests.kit import tiny
from tests.kit.quiet import watched_environment
from tests.kit.rig import chat, replies
from tests.kit.server import KEY, Server, is_alive, wait_until
from tests.kit.tiny import TALL, WIDE

pytestmark = pytest.mark.ray


@pytest.fixture
def environment(tmp_path):
    with watched_environment(tmp_path) as environment:
        yield environment


@pytest.mark.parametrize(
    ("choice", "transport"),
    # Every test of the shared cluster runs on sockets too.
    [pytest.param("auto", "socket", marks=pytest.mark.slow), ("distributed", "gloo")],
)
def test_either_link_gives_one_text_and_ctrl_c_leaves_no_process_behind(
    tmp_path, vision_model, drafter, environment, choice, transport
):
    bodies = [chat(WIDE, "?"), chat(WIDE, "?", temperature=1, seed=7, max_tokens=40)]
    flags = f"--stage-layers 3,5 --num-gpus 0 --tensor-transport {choice} --drafter".split()
    with Server(tmp_path, vision_model, *flags, drafter, environment=environment) as server:
        server.wait_until_ready()
        api = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).chat.completions
        texts = [
            api.create(model=str(vision_model), **b).choices[0].message.content for b in bodies
        ]
        assert server.metrics()["spec_decode_num_draft_tokens_total"] > 0
        assert server.replicas()[0]["links"] == [
            {"from": sender, "to": receiver, "transport": transport}
            for sender, receiver in pairwise(["encoder", "stage-0", "stage-1", "drafter"])
        ]
        family = server.processes()
        assert server.stop(signal.SIGINT) == 0
    assert texts == [reply.text for reply in replies(bodies, vision_model, drafter, [3])]
    assert [process for process in family if is_alive(process)] == []
    assert "Traceback" not in server.log


def test_sigterm_while_loading_leaves_no_process_behind(tmp_path, vision_model, environment):
    with Server(tmp_path, vision_model, environment=environment) as server:
        server.wait_for("Loading")
        wait_until(lambda: any("ServeRepli" in p.name() for p in server.processes() if is_alive(p)))
        family = server.processes()
        assert server.stop(signal.SIGTERM) == 0
    assert [process for process in family if is_alive(process)] == []
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_failed_check_ends_in_one_line_although_ray_has_started(
    tmp_path, text_model, environment
):
    with Server(tmp_path, text_model, "--stage-layers", "3,4", environment=environment) as server:
        server.wait_for("Starting Ray")
        wait_until(lambda: any(p.name() == "raylet" for p in server.processes() if is_alive(p)))
        processes = server.processes()
        assert server.process.wait(300) == 1
    assert server.log.endswith("--stage-layers adds up to 7 layers, but the model has 8\n")
    assert "Traceback" not in server.log and not any(map(is_alive, processes))


@pytest.mark.slow
def test_a_worker_that_cannot_load_ends_in_one_line(tmp_path, vision_model, drafter, environment):
    doomed = shutil.copytree(drafter, tmp_path / "drafter")
    # The user's cache has the C kernels. The test of the links starts without them.
    environment["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    with Server(tmp_path, vision_model, "--drafter", doomed, environment=environment) as server:
        server.wait_for("Loading")  # the early checks have passed
        (doomed / "model.safetensors").unlink()
        assert server.process.wait(300) == 1
    assert "has no weights" in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_program_connects_again_after_a_restart(tmp_path, text_model):
    answers = []
    for _ in range(2):
        with Server(tmp_path, text_model) as server:
            server.wait_until_ready()
            with server.client() as client:
                answers.append(client.chat("Hi", temperature=0, max_tokens=3).token_ids)
    assert answers[0] == answers[1] != []


@pytest.mark.slow
def test_a_short_soak_leaves_nothing_wrong_lost_or_held(environment):
    soak = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    command = [sys.executable, soak, "--requests", "2000", "--kill-every", "15"]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=1200)


@pytest.mark.slow
def test_the_example_composes_eyrie_into_another_application_with_two_encoders(
    tmp_path, vision_model, drafter, oracle, environment
):
    (tmp_path / "wide.png").write_bytes(WIDE)
    (tmp_path / "tall.png").write_bytes(TALL)
    settings = {"model": str(vision_model), "drafter": str(drafter)}
    settings |= {"num_encoders": 2, "tensor_transport": "distributed"}
    example = Path(__file__).parents[2] / "examples" / "composed.py"
    command = [sys.executable, example, "wide.png", "tall.png", "--settings", json.dumps(settings)]
    output, family = tmp_path / "output", set()

    def has_ended():
        family.update(program.children(recursive=True))
        return program.poll() is not None

    with output.open("w") as file:
        program = psutil.Popen(command, cwd=tmp_path, env=os.environ | environment, stdout=file)
    try:
        wait_until(has_ended, 600)
    finally:
        with suppress(psutil.NoSuchProcess):
            program.kill()
    assert program.returncode == 0
    assert [process for process in family if is_alive(process)] == []

    def greedy(*parts):
        ids, _ = oracle.greedy(parts, 24)
        return tiny.tokenizer().decode(ids, skip_special_tokens=True).strip()

    (printed,) = (line for line in output.read_text().splitlines() if line.startswith("{"))
    assert json.loads(printed) == {
        "theme": greedy(WIDE, TALL, "What do these have in common?"),
        "captions": [greedy(image, "What is this?") for image in (WIDE, TALL)],
    }
