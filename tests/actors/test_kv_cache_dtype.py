"""`--kv-cache-dtype`, from the settings to the logits."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.models import kv_cache, kv_layout
from eyrie.models.backends.select import META, select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.drafters import mtp
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.mistral.tensor_names import RENAMES
from eyrie.models.loading.weights import Weights
from eyrie.models.quantization.kv_scales import read_kv_scales
from tests.kit import tiny
from tests.kit.marks import slow
from tests.kit.rig import Rig

CPU, PLAIN = DeviceConfig.on_cpu(), DeviceConfig.on_cpu("float32")
FP8 = PLAIN.with_kv_cache_dtype("fp8")


def plan_for(model, num_gpus=0, **settings):
    return PipelinePlan.validate(Settings(model=str(model), **settings), num_gpus)


def first_logits(model, device_config, drafter="none"):
    rig = Rig(model, drafter, device_config=device_config)
    rig.answer("Hello, world", max_tokens=4, ignore_eos=True)
    return rig.logits[0].nan_to_num(nan=torch.nan, neginf=0)  # a padded vocabulary is masked


def distance(logits, exact):
    return float((logits - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("num_gpus", "settings"),
    [
        (0, {"kv_cache_dtype": "float16"}),
        (0, {"kv_cache_dtype": "bfloat16"}),
        (1, {"kv_cache_dtype": "fp8"}),
        (1, {"kv_cache_dtype": "fp8_e5m2"}),
    ],
    ids=str,
)
def test_a_page_takes_half_the_memory(text_model, drafter, num_gpus, settings):
    usual, plan = (
        plan_for(text_model, num_gpus, drafter=str(drafter), **s) for s in ({}, settings)
    )
    assert usual.device_config.kv_dtype == usual.device_config.dtype
    assert 2 * plan.page_bytes(plan.addresses) == usual.page_bytes(usual.addresses)
    if not num_gpus:
        assert plan.scheduler_config.num_pages // 2 == usual.scheduler_config.num_pages
        described = select_backend(plan.device_config).describe()
        assert described.endswith(f"; KV cache in {settings['kv_cache_dtype']}")


def test_fp8_on_a_cpu_needs_plain_torch(text_model):
    with pytest.raises(StartupError, match=r"is fp8_e4m3, .* give float16, or add --dtype float32"):
        plan_for(text_model, kv_cache_dtype="fp8_e4m3")
    assert plan_for(text_model, kv_cache_dtype="fp8", dtype="float32").device_config == FP8


def test_the_plan_counts_what_the_workers_allocate(model_of, monkeypatch):
    """Inkling's pages also hold convolutions' inputs, and its drafter's hold hidden states."""
    rig, sizes = Rig(model_of("inkling_mm_model"), None, device_config=FP8), []

    def make_pool(*arguments):
        sizes.append((pool := kv_cache.make_pool(*arguments)).nbytes)
        return pool

    def allocated(num_pages):
        sizes.clear()
        for worker in rig.pipeline.by_address.values():
            worker.resize_kv(num_pages)
        return sum(sizes)

    for module in kv_layout, mtp:
        monkeypatch.setattr(module, "make_pool", make_pool)
    assert rig.plan.drafter.name == "mtp"
    assert allocated(3) - allocated(2) == rig.plan.page_bytes(rig.plan.addresses)


@pytest.mark.parametrize(
    "family", ["llama", "inkling_text", *map(slow, ["mistral4", "gemma4_text", "qwen3_5_text"])]
)
def test_the_logits_move_by_as_much_as_the_type_rounds(model_of, drafter, family):
    """The rig also requires the same bits of a fused chain of drafts and an unfused one."""
    model, own_drafter = model_of(family), drafter if family == "llama" else None
    exact = first_logits(model, CPU, own_drafter)
    configs = CPU.with_kv_cache_dtype("float16"), CPU.with_kv_cache_dtype("bfloat16"), FP8
    float16, bfloat16, fp8 = (distance(first_logits(model, c, own_drafter), exact) for c in configs)
    assert 0 < float16 < bfloat16 < fp8 < 0.3
    assert float16 < 0.003


def test_a_checkpoints_scales_keep_large_values_from_saturating(tmp_path):
    def write(name, scales):
        model = tiny.write_llama(tmp_path / name, num_hidden_layers=1)
        tensors, prefix = load_file(model / "model.safetensors"), "model.layers.0.self_attn."
        for large, small in ("k", "q"), ("v", "o"):  # which changes no result
            tensors[f"{prefix}{large}_proj.weight"] *= 4096
            tensors[f"{prefix}{small}_proj.weight"] /= 4096
        tensors |= {prefix + key: torch.tensor(scale) for key, scale in scales.items()}
        save_file(tensors, model / "model.safetensors")
        return model

    scaled, unscaled = write("scaled", {"k_scale": 300.0, "v_scale": 500.0}), write("unscaled", {})
    exact = first_logits(scaled, PLAIN)
    rounded, saturated = (distance(first_logits(each, FP8), exact) for each in (scaled, unscaled))
    assert 0 < rounded < 0.01 and 0.1 < saturated < 2


def scales_of(tensors):
    return read_kv_scales(Weights({n: torch.tensor(t) for n, t in tensors.items()}, META))


def mistral_name(name):
    ((_, rename),) = RENAMES
    return rename([f"layers.0.attention.{name}.qscale_act"]).partition("self_attn.")[2]


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({}, (1, 1)),
        ({"k_scale": [2.0], "v_scale": [3.0]}, (2, 3)),
        ({"k_scale": [[[2.0]], [[5.0]]], "v_scale": [[[3.0]], [[1.0]]]}, (5, 3)),
        ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0}, (2, 3)),
        ({mistral_name("k_fake_quantizer"): 2.0, mistral_name("v_fake_quantizer"): 3.0}, (2, 3)),
        ({mistral_name("kv_fake_quantizer"): 2.0}, (2, 2)),
        ({"kv_scale": 2.0}, (2, 2)),
    ],
)
def test_each_tools_names_for_the_scales(tensors, expected):
    assert scales_of(tensors) == expected


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan])
def test_a_scale_that_was_never_calibrated_is_refused(scale):
    with pytest.raises(
        CheckpointError, match=rf"v_scale is {scale}, .* leave out --kv-cache-dtype"
    ):
        scales_of({"v_scale": scale})
