"""Vision towers of published shapes, with random weights and random images."""

import torch
from transformers import BatchFeature, Idefics3Config, Qwen2_5_VLConfig

from eyrie.actors.plan import PipelinePlan
from eyrie.models.backends.select import select_backend
from eyrie.models.multimodal import MultimodalModel
from gpu_checks.bench import Bench
from gpu_checks.random_models import make_plan

_QWEN2_5_VL_7B = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
_TOY_QWEN = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 8,
    "fullatt_block_indexes": [1],
}
_SMOLVLM_256M = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
_TOY_SMOLVLM = {"hidden_size": 8, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_NO_TEXT = {"num_hidden_layers": 1}  # it is never loaded
_PATCH_VALUES = 3 * 2 * 14 * 14  # Qwen's: colours, frames, height and width


def qwen2_5_vl_7b(bench: Bench) -> PipelinePlan:
    tower = bench.pick(_QWEN2_5_VL_7B, _TOY_QWEN)
    return make_plan(bench, Qwen2_5_VLConfig(text_config=dict(_NO_TEXT), vision_config=tower))


def smolvlm_256m(bench: Bench) -> PipelinePlan:
    tower = bench.pick(_SMOLVLM_256M, _TOY_SMOLVLM) | {"num_hidden_layers": bench.pick(12, 1)}
    text = _NO_TEXT | {"model_type": "llama"}
    return make_plan(bench, Idefics3Config(text_config=text, vision_config=tower, scale_factor=4))


def load_tower(plan: PipelinePlan) -> MultimodalModel:
    model = plan.vision_model()
    model.load_encoder(plan.target.weights(select_backend(plan.device_config)))
    return model


def qwen_image(bench: Bench, number: int = 0) -> BatchFeature:
    """About a megapixel. Each number gives another size, whose last windows are not full."""
    height, width = (side + 4 * number for side in bench.pick((74, 70), (10, 6)))
    patches = torch.randn(height * width, _PATCH_VALUES, device=bench.device, dtype=bench.dtype)
    grid = torch.tensor([[1, height, width]], device=bench.device)
    return BatchFeature({"pixel_values": patches, "image_grid_thw": grid})
