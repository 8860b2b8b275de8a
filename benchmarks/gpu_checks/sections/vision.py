"""Vision towers with Eyrie's attention and batches of tiles, beside the other ways to run them."""

import statistics
from functools import partial

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, BatchFeature

from eyrie.models.backends.triton.vision_tower import patch_convolutions
from eyrie.models.multimodal import MultimodalModel
from gpu_checks.bench import Bench
from gpu_checks.comparison import allowance, relative_errors
from gpu_checks.random_models import in_plain_torch, with_device
from gpu_checks.towers import load_tower, qwen2_5_vl_7b, qwen_image, smolvlm_256m

_NUM_TILES = 17


def run(bench: Bench) -> None:
    with bench.attempt("Qwen2.5-VL"):
        _check_windows(bench)
    with bench.attempt("SmolVLM"):
        _time_tiles(bench)
    _time_patch_embedding(bench)


def _check_windows(bench: Bench) -> None:
    plan, image = qwen2_5_vl_7b(bench), qwen_image(bench)
    own, plain = load_tower(plan), load_tower(in_plain_torch(plan))
    patch_convolutions(plain.network.model.visual)  # so that only its attention differs in speed
    in_float32 = load_tower(with_device(in_plain_torch(plan), dtype=torch.float32))
    expected = in_float32.encode(BatchFeature(image.data.copy()).to(torch.float32))
    error, plain_error = (relative_errors(m.encode(image), expected).max() for m in (own, plain))
    detail = f"error {error:.1e} of {allowance(plain_error):.1e}"
    bench.require("Qwen2.5-VL's embeddings", float(error) <= allowance(plain_error), detail)
    _time_images(bench, "one padded call a layer (in use)", own)
    _time_images(bench, "a call a window, with cuDNN allowed", plain)
    if bench.on_gpu:  # it has no kernel for CPUs
        AttentionInterface.register("varlen_flash", _attend_by_varlen)
        own.network.model.visual.config._attn_implementation = "varlen_flash"
        _time_images(bench, "torch's varlen_attn", own)


def _time_images(bench: Bench, way: str, tower: MultimodalModel) -> None:
    bench.time(f"a megapixel by {way}", partial(tower.encode, qwen_image(bench)))
    seconds = [bench.seconds(partial(tower.encode, qwen_image(bench, n))) for n in (1, 2, 3)]
    bench.note_time("the same, for a size not seen before", 1000 * statistics.median(seconds))


def _attend_by_varlen(_, *heads, cu_seq_lens_q, max_length_q, **options):
    packed = (part[0].transpose(0, 1) for part in heads)
    longest = int(max_length_q)
    return varlen_attn(*packed, cu_seq_lens_q, cu_seq_lens_q, longest, longest), None


def _time_tiles(bench: Bench) -> None:
    tower = load_tower(smolvlm_256m(bench))
    side = tower.config.vision_config.image_size
    tiles = torch.randn(1, _NUM_TILES, 3, side, side, device=bench.device, dtype=bench.dtype)
    for way, count in ("together (in use)", _NUM_TILES), ("one by one", 1):
        images = [BatchFeature({"pixel_values": part}) for part in tiles.split(count, 1)]
        name = f"SmolVLM-256M's {_NUM_TILES} tiles {way}"
        bench.time(name, lambda images=images: list(map(tower.encode, images)))


def _time_patch_embedding(bench: Bench) -> None:
    """The convolution may take seconds, so it comes last, and each way runs only twice."""
    plan, patches = qwen2_5_vl_7b(bench), qwen_image(bench).pixel_values
    for way, own in ("a matmul (in use)", plan), ("a convolution", in_plain_torch(plan)):
        embed = partial(load_tower(own).network.model.visual.patch_embed, patches)
        embed()
        bench.note_time(f"a megapixel's patch embedding by {way}", 1000 * bench.seconds(embed))


PROCESSES = [run]
