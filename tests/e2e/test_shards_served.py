"""Two stages of two shards through `eyrie serve`, on Gloo."""

import signal
from contextlib import contextmanager

import openai
import psutil
import pytest

from tests.kit.families import VISION, WRITERS
from tests.kit.oracle import oracle_for
from tests.kit.rig import message
from tests.kit.server import KEY, Server, is_alive, wait_until
from tests.kit.streams import assert_streamed
from tests.kit.tiny import WIDE
from tests.kit.training import write_learnable_model

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SHARDS = ["stage-0", "stage-0.1", "stage-1", "stage-1.1"]
LENGTH = 60


@contextmanager
def serving(folder, model, *flags):
    sizes = "-pp", "2", "-tp", "2", "--max-num-batched-tokens", "9"
    flags += ("--no-prompt-lookup",)  # with long copies, an answer could end before the loss
    with Server(folder, str(model), *sizes, "--served-model-name", "tiny", *flags) as server:
        server.wait_until_ready()
        yield server


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def find(server, name):
    return psutil.Process(next(w["pid"] for w in server.workers() if w["name"] == name))


def assert_answers(server, model, parts, after_first_token=lambda: None):
    oracle = oracle_for(model)
    answer = oracle.greedy(parts, LENGTH)[0]
    chunks = client_of(server).chat.completions.create(
        model="tiny",
        messages=[message(*parts)],
        temperature=0,
        max_tokens=LENGTH,
        logprobs=True,
        top_logprobs=20,
        stream=True,
    )
    choices = (chunk.choices[0] for chunk in chunks)
    first = next(choice for choice in choices if choice.logprobs)
    after_first_token()
    assert_streamed(oracle, parts, answer, [first, *choices])


@pytest.mark.parametrize("family", WRITERS)
def test_a_family_answers_as_transformers_does_though_a_shard_is_killed(
    model_of, drafter, tmp_path, family
):
    model, parts = model_of(family), ("A", WIDE, "?") if family in VISION else ("Once upon a time",)
    victim = SHARDS[(list(WRITERS).index(family) + 1) % 4]
    with serving(tmp_path, model, "--drafter", str(drafter)) as server:
        assert ", shard 1 of 2\n" in server.log
        assert_answers(server, model, parts, find(server, victim).kill)
        (replica,) = server.replicas()
        assert replica["epoch"] == 1, "the answer needed the new shards"
        stages = {w["name"]: w for w in replica["workers"] if w["role"] == "stage"}
        assert [(name, w["shard"]) for name, w in stages.items()] == [
            (n, int("." in n)) for n in SHARDS
        ]
        replaced = [w["name"] for w in replica["workers"] if w["restarts"]]
        assert replaced == [name for name in SHARDS if name[:7] == victim[:7]]
        assert f'worker="{victim}"' in server.get("/metrics")
        assert server.metrics()["spec_decode_num_drafts_total"] > 0
        sockets = (each for name in SHARDS for each in find(server, name).net_connections())
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


def test_any_shard_may_be_killed_or_frozen_while_idle_or_at_work(vision_model, drafter, tmp_path):
    losses = [
        ("stage-0", signal.SIGKILL, "idle"),
        ("stage-1.1", signal.SIGKILL, "idle"),
        ("stage-1", signal.SIGKILL, "at work"),
        ("stage-0.1", signal.SIGKILL, "at work"),
        ("stage-1", signal.SIGSTOP, "idle"),
        ("stage-0.1", signal.SIGSTOP, "idle"),
        ("stage-0", signal.SIGSTOP, "at work"),
        ("stage-1.1", signal.SIGSTOP, "at work"),
        ("drafter", signal.SIGKILL, "at work"),
    ]
    with serving(tmp_path, vision_model, "--drafter", str(drafter)) as server:
        for epoch, (name, number, when) in enumerate(losses, 1):
            before = {w["name"]: psutil.Process(w["pid"]) for w in server.workers()}

            def lose(victim=before[name], number=number):
                victim.send_signal(number)

            if when == "idle":
                lose()
                wait_until(lambda epoch=epoch: server.replicas()[0]["epoch"] == epoch)
            assert_answers(server, vision_model, (WIDE, "?"), *[lose] * (when != "idle"))
            assert server.replicas()[0]["epoch"] == epoch
            replaced = [process for each, process in before.items() if each[:7] == name[:7]]
            # Ray gives a frozen process a few seconds to end by itself.
            wait_until(lambda replaced=replaced: not any(map(is_alive, replaced)))
            assert sum(map(is_alive, before.values())) == len(before) - len(replaced)


def test_a_drafter_is_learnt_beside_shards(tmp_path):
    model, flags = write_learnable_model(tmp_path / "model"), ("--learn-drafter", "drafter")
    with Server(tmp_path, model, "-tp", "2", "--no-prompt-lookup", *flags) as server:
        server.wait_until_ready()
        fields = {"model": str(model), "max_tokens": 48, "extra_body": {"ignore_eos": True}}
        prompts = [f"Number {number}" for number in range(64)]
        client_of(server).completions.create(prompt=prompts, temperature=0, **fields)
        wait_until(lambda: server.metrics()["learner_trained_tokens_total"] > 0)
        assert "The learner has a fault" not in server.log
