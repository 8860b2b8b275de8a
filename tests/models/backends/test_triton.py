"""Each Triton kernel against its twin in plain torch, on odd shapes."""

import random
from dataclasses import replace

import pytest
import torch

from eyrie.models import sampling
from eyrie.models.backends import triton as kernels
from eyrie.models.backends.reference.attention import ReferenceAttentionMetadata
from eyrie.models.backends.reference.rope import Rotary
from eyrie.models.backends.runner import make_runner
from eyrie.models.kv_cache import PagedKV, Span
from eyrie.models.layers import mlp
from eyrie.models.layers.decoder_layer import QKV, RMSNorm
from eyrie.models.layers.moe import load_experts
from eyrie.models.loading.weights import Weights
from eyrie.models.sampling import SamplingMetadata
from eyrie.models.spec import AttentionRange, DecoderSpec, LayerSpec, RopeSpec
from tests.kit.triton_device import DTYPES, FUSED, PLAIN, REPLAYED, assert_within_rounding

PAGE_SIZE, NUM_PAGES = 4, 160


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(
        PLAIN.device, dtype
    )


def pages(count, first):
    return random.Random(first).sample(range(first, first + count), count)


DECODING = [Span(201, 1, pages(51, 0))]  # its context is split between programs
MIXED = [
    Span(0, 1, [60]),
    Span(70, 4, pages(20, 61), window_lag=2),
    Span(5, 23, pages(7, 90), grids=[(7, 2, 3)]),
]
PREFILL = [Span(9, 258, pages(70, 0))]  # its tiles are larger


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 37, 1100])
def test_row_kernels(width, dtype):
    wide, scale = noise(3, 2 * width, dtype=dtype), noise(width, dtype=dtype)
    rows, more = wide.chunk(2, 1)

    def norm(values):
        return torch.rms_norm(values.float(), (width,), scale.float(), 0.1)

    assert_within_rounding(kernels.rms_norm(rows, scale, 0.1), norm(rows))
    total, normed = kernels.add_and_norm(rows, more, scale, 0.1)
    assert_within_rounding(total, rows.float() + more)
    assert_within_rounding(normed, norm(rows.float() + more))
    assert_within_rounding(kernels.silu_and_mul(wide), mlp.silu_and_mul(wide.float()))


def attend(device_config, stored_as, spans, heads, attention_range, has_norms):
    """The attended rows and the pool afterwards. Slots that hold no context hold NaN."""
    num_heads, num_kv_heads, head_dim = heads
    half = head_dim // 2
    rotary = RopeSpec(tuple(0.7**n for n in range(half)), axes=tuple(n % 4 for n in range(half)))
    spec = DecoderSpec(
        0, 0, *heads, 0.1, 0, (LayerSpec(mlp.DenseMlpSpec(0), rotary, attention_range),)
    )
    kv = PagedKV(spec, range(1), NUM_PAGES, PAGE_SIZE, device_config)
    pool = kv.pools[0].fill_(torch.nan)
    for span in spans:
        slots = [span.pages[n // PAGE_SIZE] * PAGE_SIZE + n % PAGE_SIZE for n in range(span.start)]
        pool[slots] = device_config.put(noise(span.start, *pool.shape[1:], dtype=stored_as))
    scales = {f"{n}.weight": 1 + noise(n + 1, head_dim, dtype=stored_as)[0] / 4 for n in (0, 1)}
    norms = [RMSNorm(Weights(scales, device_config), name, head_dim, 0.1) for name in "01"]
    turns = Rotary(spec, range(1), device_config)

    def step(packings, rows):
        cos_sin = turns(packings[0].positions)[0]
        return [packings[0].attend(0, QKV(rows, num_heads, has_norms and norms, cos_sin))]

    count = sum(span.length for span in spans)
    rows = device_config.put(noise(count, num_heads + 2 * num_kv_heads, head_dim, dtype=stored_as))
    if device_config.fuse:
        return *make_runner(step, kv)([spans], rows), pool
    return *step([ReferenceAttentionMetadata(kv, spans)], rows), pool


def assert_attends_as_its_twin(device_config, *case):
    attended, pool = attend(device_config, device_config.dtype, *case)
    expected, expected_pool = attend(PLAIN, device_config.dtype, *case)
    assert_within_rounding(attended, expected)
    assert_within_rounding(pool.nan_to_num(99), expected_pool.nan_to_num(99))


@pytest.mark.parametrize(
    "attention_range",
    [AttentionRange(), AttentionRange(window=6), AttentionRange(block=8)],
    ids=str,
)
@pytest.mark.parametrize("spans", [DECODING, MIXED, PREFILL], ids=["decoding", "mixed", "prefill"])
def test_attention_and_the_keys_that_it_stores(spans, attention_range):
    assert_attends_as_its_twin(FUSED, spans, (3, 1, 12), attention_range, False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [(2, 2, 32), (14, 2, 80)], ids=str)
def test_padded_attention_with_head_norms(heads, dtype):
    assert_attends_as_its_twin(
        replace(REPLAYED, dtype=dtype), MIXED[:2], heads, AttentionRange(), True
    )


CHOICES = {  # among 5 experts
    "one token": [[4, 0, 2]],
    "an unused expert": [[n % 2, 3 + n % 3 // 2] for n in range(41)],
    "all on one expert": [[3]] * 70,
    "as many tiles as can be": [[0], [1], [2]] * 17 + [[3], [4]],
    "prefill": [[n % 3, 4] for n in range(515)],  # its tiles are larger
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CHOICES)
def test_each_row_is_multiplied_by_its_experts_matrix(case, dtype):
    choices = FUSED.indices(CHOICES[case])
    rows, stack = noise(*choices.shape, 131, dtype=dtype), noise(5, 133, 131, dtype=dtype) / 8
    products = kernels.grouped_matmul(rows, stack, kernels.group_by_expert(choices, 5))
    by_all = torch.einsum("tki,eoi->tkeo", rows.float(), stack.float())
    assert_within_rounding(products, by_all.take_along_dim(choices[..., None, None], 2)[:, :, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_are_unharmed_by_padding_and_by_unchosen_weights(dtype):
    stacks = {"gate_up_proj": noise(5, 37, 42), "down_proj": noise(5, 21, 37)}
    stacks = {name: stack.to(dtype) / 8 for name, stack in stacks.items()}
    for stack in stacks.values():
        stack[2] = torch.nan
    fused, plain = (
        load_experts(Weights(stacks, device_config), 5, 37, 21, is_transposed=True)
        for device_config in (replace(FUSED, dtype=dtype), PLAIN)
    )
    choices = FUSED.indices(CHOICES["an unused expert"])
    rows = noise(len(choices), 1, 37, dtype=dtype)
    rows[-2], rows[-1] = 0, torch.nan
    rows = rows.expand(-1, 2, -1)
    assert_within_rounding(fused(rows, choices)[:-1], plain(rows[:-1].float(), choices[:-1]))


@pytest.mark.parametrize("vocab_size", [7, 5000])
def test_a_seed_draws_the_tokens_that_it_does_on_the_cpu(vocab_size):
    settings = [(0, 1, 0), (1e-40, 0.5, 3), (1, 1, 0), (0.6, 1, 5), (2, 0.7, 0), (0.8, 0.9, 40)]
    settings += [(1, 1e-12, 0), (1, 1, 10**6)]
    seeds = [0, 1, -1, 2**63, 2**64 - 1, 12345, 7, 8]
    draws = [
        SamplingMetadata(range(100 * n, 100 * n + 6), *setting, seeds[n])
        for n, setting in enumerate(settings)
    ]
    draws += [
        SamplingMetadata(range(6), 0.7, 1, 0, 3, min_p=0.3),
        SamplingMetadata(range(6), 2, 0.9, 50, 4, min_p=1),
    ]
    logits = noise(6 * len(draws), vocab_size, dtype=torch.float16)  # so that some are tied
    logits[0, [3, -1]] = 9
    assert kernels.sample(logits, draws, FUSED) == sampling.sample(logits.cpu(), draws)
