"""Every family through `eyrie serve` and HTTP, with stages, chunks, caches and a drafter."""

import json

import openai
import psutil
import pytest
import torch

from tests.kit import tiny
from tests.kit.dflash import PlainDFlash
from tests.kit.eagle import PlainEagle
from tests.kit.families import VISION, WRITERS
from tests.kit.gemma4 import write_assistant
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import message
from tests.kit.server import KEY, Server
from tests.kit.tiny import TALL, WIDE

pytestmark = [pytest.mark.ray, pytest.mark.slow]

EAGLES = {"llama": "llama", "llama4": "llama4_text", "mistral3": "mistral"}
EAGLES |= {"mistral3_latent": "mistral4"}


def assert_serves(folder, name, model, parts, *arguments):
    oracle = oracle_for(model)
    answer = oracle.greedy(parts, 16)[0]
    expected = oracle.processor.decode(answer, skip_special_tokens=True)
    logits = oracle.forward(parts, answer[:-1])[0][-len(answer) :]
    with Server(folder, name, "--max-num-batched-tokens", "9", *arguments) as server:
        server.wait_until_ready()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        for _ in "cold", "cached":
            reply = client.chat.completions.create(
                model=name,
                messages=[message(*parts)],
                temperature=0,
                max_tokens=16,
                logprobs=True,
                top_logprobs=20,
            )
            assert reply.choices[0].message.content == expected
            tokens = reply.choices[0].logprobs.content
            logprobs = torch.tensor([[top.logprob for top in each.top_logprobs] for each in tokens])
            assert_same(logprobs, logits.log_softmax(-1).topk(20).values[: len(tokens)])
        metrics = server.metrics()
        assert metrics["prefix_cache_hits_total"] > 0
        assert metrics["spec_decode_num_drafts_total"] > 0
        return server.workers(), server.log


@pytest.mark.parametrize("family", WRITERS)
def test_a_family_answers_as_transformers_does(model_of, drafter, tmp_path, family):
    model = model_of(family)
    parts = ("A", WIDE, TALL, "?") if family in VISION else ("Once upon a time, far away",)
    if family in EAGLES:
        drafter = PlainEagle(EAGLES[family]).write(tmp_path / "eagle")
    spelling = json.dumps({"method": "eagle", "model": str(drafter), "num_speculative_tokens": 5})
    num_layers = len(oracle_for(model).decoder.layers)
    arguments = ["--speculative-config", spelling, "--stage-layers", f"2,3,{num_layers - 5}"]
    workers, log = assert_serves(tmp_path, str(model), model, parts, *arguments)
    stages = [w["layers"] for w in workers if w["role"] == "stage"]
    assert stages == [[0, 2], [2, 5], [5, num_layers]]
    is_blind = family in VISION and family not in EAGLES
    assert log.count("takes no image embeddings") == is_blind


@pytest.mark.parametrize("family", ["inkling_mm_model", "qwen3_5"])
def test_a_target_drafts_with_its_own_mtp_by_default(model_of, tmp_path, family):
    model, parts = model_of(family), ("A", WIDE, TALL, "?")
    workers, log = assert_serves(tmp_path, str(model), model, parts, "--stage-layers", "2,3,3")
    assert [worker["role"] for worker in workers] == ["encoder", *["stage"] * 3, "drafter"]
    assert "takes no image embeddings" not in log


def test_recurrent_states_are_rebuilt_after_a_stage_is_killed(model_of, tmp_path):
    model, parts, length = model_of("qwen3_5"), ("A", WIDE, TALL, "?"), 200
    oracle = oracle_for(model)
    expected = oracle.processor.decode(oracle.greedy(parts, length)[0], skip_special_tokens=True)
    with Server(tmp_path, str(model), "--stage-layers", "2,3,3") as server:
        server.wait_until_ready()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        stage = psutil.Process(next(w["pid"] for w in server.workers() if w["name"] == "stage-0"))
        chunks = client.chat.completions.create(
            model=str(model),
            messages=[message(*parts)],
            temperature=0,
            max_tokens=length,
            stream=True,
        )
        pieces = (chunk.choices[0].delta.content or "" for chunk in chunks)
        first = next(filter(None, pieces))
        stage.kill()
        assert first + "".join(pieces) == expected
        assert server.replicas()[0]["epoch"] == 1, "the answer needed the new stage"


def test_gemma4_with_its_assistant(model_of, tmp_path):
    model = model_of("gemma4")
    assistant = write_assistant(tmp_path / "assistant", model)
    spelling = json.dumps({"method": "mtp", "model": str(assistant), "num_speculative_tokens": 3})
    arguments = ["--speculative-config", spelling, "--pipeline-parallel-size", "3"]
    workers, _ = assert_serves(tmp_path, str(model), model, ("A", WIDE, TALL, "?"), *arguments)
    assert [worker["role"] for worker in workers] == ["encoder", *["stage"] * 3, "drafter"]


def test_a_drafter_alone_is_served_with_its_verifier(model_of, tmp_path):
    (tmp_path / "target").symlink_to(model_of("qwen3"))
    tiny.write_drafter(
        tmp_path / "drafter", speculators_config={"verifier": {"name_or_path": "target"}}
    )
    assert_serves(tmp_path, "drafter", model_of("qwen3"), ("Once upon a time, far away",))


def test_a_dflash_drafter_alone_is_served_with_its_verifier(model_of, tmp_path):
    model = model_of("qwen3_vl")
    PlainDFlash().write_speculators(tmp_path / "drafter", model)
    assert_serves(tmp_path, "drafter", model, ("A", WIDE, TALL, "?"), "--stage-layers", "3,5")
