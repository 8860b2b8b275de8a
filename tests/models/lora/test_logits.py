"""Adapters and their base in one batch, against peft."""

import re

import pytest
import torch

from eyrie.cluster.settings import DEFAULT_MODEL, ONE_TILE
from eyrie.models.device import DeviceConfig
from tests.kit.adapters import SCORED, TINY_SCORED, Adapted, assert_scored_as
from tests.kit.families import VISION, WRITERS
from tests.kit.marks import slow
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.quantized import FORMATS, write_quantized
from tests.kit.real import PROMPTS
from tests.kit.rig import Rig, Scripted, logprobs_of, output
from tests.kit.tiny import WIDE, write_llama

# Between them these have reordered and repeated outputs, biases, fused delta nets and shared KV.
QUICK = ["gemma4", "qwen2", "qwen3_5"]
_REFUSED = re.compile(r"kv_b_proj|audio")
PARTS = (WIDE, "What?")


def run_together(rig, oracles, parts):
    """Each model gets the same prompt, so a cache that ignored the adapter would be hit."""
    requests = {name: rig.add(*parts, model=name, **TINY_SCORED) for name in oracles}
    rig.run()
    for name, request in requests.items():
        assert_scored_as(oracles[name], parts, request)
    assert len({logprobs_of(each)[0, 0, 1].item() for each in requests.values()}) == len(oracles)
    return requests


def lora_modules(oracles):
    return tuple(f"{name}={oracle.folder}" for name, oracle in oracles.items() if name)


@pytest.mark.parametrize("family", [f if f in QUICK else slow(f) for f in WRITERS])
def test_every_family_with_lora_and_dora_across_stages_and_shards(model_of, family, tmp_path):
    def is_target(name):
        is_interleaved = "inkling" in family and re.search(r"mlp\.(gate|up)_proj", name)
        return not (is_interleaved or _REFUSED.search(name))

    model = model_of(family)
    oracles = {
        "lora": Adapted(model, tmp_path / "lora", target_modules=is_target),
        None: oracle_for(model),
        "dora": Adapted(model, tmp_path / "dora", 1, target_modules=is_target, use_dora=True),
    }
    for num_shards in 1, 2:
        options = {"num_shards": num_shards, "max_num_batched_tokens": 23}
        rig = Rig(model, cuts=[2], lora_modules=lora_modules(oracles), **options)
        run_together(rig, oracles, PARTS if family in VISION else ("Hello there",))


def test_over_quantised_weights_with_biases_that_one_shard_adds(tmp_path):
    sizes = {"num_hidden_layers": 2, "head_dim": 16, "intermediate_size": 64}
    model = write_llama(tmp_path / "model", **sizes, attention_bias=True, mlp_bias=True)
    quantized, dequantized = write_quantized(model, tmp_path, FORMATS["W4A16_ASYM"])
    oracles = {"dora": Adapted(dequantized, tmp_path / "dora", use_dora=True)}
    oracles[None] = oracle_for(dequantized)
    for num_shards in 1, 2:
        rig = Rig(quantized, lora_modules=lora_modules(oracles), num_shards=num_shards)
        run_together(rig, oracles, ("Hello",))


@pytest.mark.parametrize(
    "device_config", [DeviceConfig.on_cpu(), DeviceConfig.on_cpu("float32")], ids=["C", "torch"]
)
def test_scales_ranks_and_16_bit_files(vision_model, in_decoder, device_config, tmp_path):
    patterns = {
        "rank_pattern": {"k_proj": 3, r"layers\.1\.mlp\..*": 37},
        "alpha_pattern": {"^model.text_model.layers.2.mlp.up_proj": 1, "v_proj": 20},
    }
    oracles = {
        "rs": Adapted(vision_model, tmp_path / "rs", dtype=torch.bfloat16, use_rslora=True),
        "patterns": Adapted(vision_model, tmp_path / "patterns", dtype=torch.float16, **patterns),
        "few": in_decoder,
    }
    rig = Rig(vision_model, lora_modules=lora_modules(oracles), device_config=device_config)
    run_together(rig, oracles, PARTS)


def test_a_prompts_logprobs_come_from_its_own_head(text_model, tmp_path):
    oracles = {None: oracle_for(text_model)}
    oracles["head"] = Adapted(text_model, tmp_path, target_modules=["lm_head"])
    rig = Rig(text_model, lora_modules=lora_modules(oracles))
    requests = [rig.add("Hello", model=name, prompt_logprobs=0, max_tokens=1) for name in oracles]
    rig.run()
    for request, oracle in zip(requests, oracles.values(), strict=True):
        (scored,) = (
            o.prompt_logprobs for o in rig.outputs if o.request_id == request.id and o.token_ids
        )
        token_ids, logprobs = torch.tensor([top[0] for _, top in scored]).T
        expected = oracle.forward(("Hello",))[0][:-1].log_softmax(-1)
        assert_same(logprobs, expected.gather(1, token_ids.long()[:, None])[:, 0])


def test_caches_are_shared_only_where_the_content_allows(
    vision_model, oracle, everywhere, in_decoder, copy
):
    oracles = {None: oracle, "tower": everywhere, "decoder": in_decoder}
    rig = Rig(vision_model, lora_modules=(*lora_modules(oracles), f"copy={copy}"))
    for name, num_encoded, is_cached in [
        (None, 1, False),
        ("decoder", 1, False),
        ("tower", 2, False),
        ("decoder", 2, True),
        ("copy", 2, True),
    ]:
        request = rig.add(*PARTS, model=name, **TINY_SCORED)
        rig.run()
        assert_scored_as(oracles.get(name, everywhere), PARTS, request)
        assert rig.stats.encoder_cache_misses == num_encoded
        assert (request.num_cached_tokens > 0) == is_cached


def test_drafts_are_verified_by_the_adapter_and_a_replay_keeps_it(vision_model, oracle, everywhere):
    oracles = {"lora": everywhere, None: oracle}
    request = (rig := Rig(vision_model, lora_modules=lora_modules(oracles))).add(
        *PARTS, model="lora", **TINY_SCORED
    )
    rig.run()
    rig = Rig(vision_model, Scripted(request.token_ids), [3], lora_modules=lora_modules(oracles))
    drafted = run_together(rig, oracles, PARTS)["lora"]
    assert output(drafted) == output(request)
    assert any(
        i.is_drafted for o in rig.outputs if o.request_id == drafted.id for i in o.token_info
    )

    replayed = rig.add(*PARTS, model="lora", **TINY_SCORED)
    rig.step()
    rig.lose_workers()
    rig.run()
    assert_scored_as(everywhere, PARTS, replayed)


@pytest.mark.real
def test_real_smolvlm_with_its_tower_and_connector_adapted(tmp_path):
    oracle = Adapted(
        DEFAULT_MODEL, tmp_path, std=0.03, image_settings=ONE_TILE, r=16, lora_alpha=32
    )
    rig = Rig(None, None, [19], lora_modules=(f"tuned={tmp_path}",))
    request = rig.add(*PROMPTS[1], model="tuned", **SCORED | {"max_tokens": 12})
    rig.run()
    assert_scored_as(oracle, PROMPTS[1], request, tolerance=2e-3)
    base = rig.add(*PROMPTS[1], **SCORED | {"max_tokens": 1})
    rig.run()
    assert (logprobs_of(base)[0, :, 1] - logprobs_of(request)[0, :, 1]).abs().max() > 0.1
    assert any(info.is_drafted for each in rig.outputs for info in each.token_info)
