"""What a GPU does differently in a vision tower, against the plain path on the CPU."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.media.decode import decode_image
from tests.kit import tiny
from tests.kit.fake_gpu import GPU, FakeGpu
from tests.kit.oracle import assert_same
from tests.kit.rig import make_plan

CPU = DeviceConfig(torch.device("cpu"), torch.float32)
ON_GPU = DeviceConfig(GPU, torch.float32, "triton")  # a tower has no kernel for a fake GPU to skip


def encode(model, size, device_config):
    """The embeddings; and for each attention call, its batch, if it had a mask, and if cuDNN."""
    plan, calls, attend = make_plan(model)[0], [], F.scaled_dot_product_attention

    def noted(query, *others, attn_mask, **options):
        calls.append((len(query), attn_mask is not None, torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, *others, attn_mask=attn_mask, **options)

    vision = plan.vision_model()
    inputs = vision.preprocess(decode_image(tiny.image(0, size)), vision.default_settings)
    with (
        FakeGpu() if device_config.is_cuda else nullcontext(),
        patch.object(F, "scaled_dot_product_attention", noted),
        torch.inference_mode(),
    ):
        vision.load_encoder(plan.target.weights(select_backend(device_config)))
        inputs = inputs.to(device=device_config.device, dtype=device_config.dtype)
        return vision.encode(inputs).cpu(), calls


@pytest.mark.parametrize(
    ("family", "size", "batches", "masked"),
    [
        ("qwen2_5_vl", (40, 24), [6, 1, 6], [True, False, True]),  # the last windows are short
        ("qwen2_5_vl", (32, 32), [4, 1, 4], [False] * 3),
        ("qwen3_vl", (40, 24), [1] * 3, [False] * 3),
        ("mistral3", (40, 24), [1] * 2, [False] * 2),
        ("idefics3", (32, 32), [5], [False]),
        ("llama4", (32, 16), [3], [False]),
    ],
)
def test_a_layer_attends_in_one_call_without_cudnn(model_of, family, size, batches, masked):
    with patch.multiple(F, conv2d=None, conv3d=None):
        embeddings, calls = encode(model_of(family), size, ON_GPU)
    assert_same(embeddings, encode(model_of(family), size, CPU)[0])
    assert calls == [(*call, False) for call in zip(batches, masked, strict=True)]


@pytest.mark.parametrize(
    ("kind", "options", "shape", "is_replaced"),
    [
        (nn.Conv2d, {}, (9, 7), True),  # the last pixels fill no patch
        (nn.Conv2d, {"padding": "valid", "bias": False}, (4, 6), True),
        (nn.Conv3d, {"kernel_size": (2, 3, 4), "stride": (2, 3, 4)}, (4, 3, 9), True),
        (nn.Conv2d, {"stride": 1}, (4, 6), False),
        (nn.Conv2d, {"padding": 1}, (4, 6), False),
        (nn.Conv2d, {"dilation": 2}, (4, 6), False),
        (nn.Conv2d, {"groups": 3}, (4, 6), False),
    ],
)
def test_only_a_convolution_over_whole_patches_becomes_a_matmul(kind, options, shape, is_replaced):
    conv = kind(3, 6, **{"kernel_size": 2, "stride": 2} | options).requires_grad_(False)
    pixels = torch.randn(2, 3, *shape)
    expected = conv(pixels)
    select_backend(ON_GPU).patch_vision_tower(conv)
    with patch.object(F, "linear", wraps=F.linear) as linear:
        assert_same(conv(pixels), expected)
    assert linear.called == is_replaced
