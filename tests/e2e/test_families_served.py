"""Every family through `eyrie serve` and HTTP, with stages, chunks, caches and a drafter."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from tests.kit import tiny
from tests.kit.dflash import PlainDFlash
from tests.kit.eagle import PlainEagle
from tests.kit.families import VISION, WRITERS
from tests.kit.gemma4 import write_assistant
from tests.kit.oracle import oracle_for
from tests.kit.rig import HOT, Rig, message
from tests.kit.server import KEY, Server
from tests.kit.streams import assert_streamed, assert_top_logprobs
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
            assert_top_logprobs(reply.choices[0].logprobs.content, logits)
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


def least_cache_bytes(model, drafter, num_tokens):
    """Enough for one request of this length, so that several must preempt each other."""
    plan = PipelinePlan.validate(Settings(model=str(model), drafter=drafter))
    page_bytes = plan.scheduler_config.pages_needed(num_tokens) * plan.page_bytes(plan.addresses)
    return page_bytes * (2 if plan.state_bytes(plan.addresses) else 1)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen3_5", "mtp"), ("qwen3_5", "dflash"), ("gemma4", "assistant"), ("gemma4", "dflash")],
)
def test_a_prefix_hit_a_preemption_and_a_killed_stage_change_nothing(
    model_of, tmp_path, family, kind
):
    """Greedy text repeats, so it gets long copies. Hot text gets the drafter's own drafts."""
    model, parts, length = model_of(family), ("A", WIDE, "?"), 120
    oracle, undrafted, drafter = oracle_for(model), Rig(model), None
    if kind == "dflash":
        drafter = str(PlainDFlash().write_zlab(tmp_path / kind))
    elif kind == "assistant":
        drafter = str(write_assistant(tmp_path / kind, model, has_clusters=False))
    greedy = {"temperature": 0}, oracle.greedy(parts, length)[0]
    sampled = [
        (options, undrafted.answer(*parts, max_tokens=length, **options))
        for options in (HOT | {"seed": seed} for seed in range(7))
    ]
    num_bytes = least_cache_bytes(model, drafter, oracle.inputs(*parts).input_ids.numel() + 160)
    arguments = ["--pipeline-parallel-size", "3", "--kv-cache-memory-bytes", str(num_bytes)]
    arguments += ["--drafter", drafter] if drafter else []

    def begin(options, answer):
        """Waits for the first token. The result reads the rest, and checks it all."""
        chunks = client.chat.completions.create(
            model=str(model),
            messages=[message(*parts)],
            max_tokens=length,
            logprobs=True,
            top_logprobs=20,
            stream=True,
            **options,
        )
        choices = (chunk.choices[0] for chunk in chunks)
        first = next(choice for choice in choices if choice.logprobs)
        return lambda: assert_streamed(oracle, parts, answer, [first, *choices])

    with Server(tmp_path, str(model), *arguments) as server, ThreadPoolExecutor(8) as pool:
        server.wait_until_ready()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        for check in pool.map(begin, *zip(*sampled, strict=True)):
            check()
        metrics = server.metrics()
        assert metrics["prefix_cache_hits_total"] > 0 and metrics["num_preemptions_total"] > 0
        accepted = metrics["spec_decode_num_accepted_tokens_total"]
        assert 0 < accepted < metrics["spec_decode_num_draft_tokens_total"]
        begin(*greedy)()

        stage = psutil.Process(next(w["pid"] for w in server.workers() if w["name"] == "stage-1"))
        checks = list(pool.map(begin, *zip(sampled[0], greedy, strict=True)))
        stage.kill()
        for check in checks:
            check()
        assert server.replicas()[0]["epoch"] == 1, "the answers needed the new stage"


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
