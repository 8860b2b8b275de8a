"""Each Triton kernel against its torch reference, on odd shapes."""

import random
from dataclasses import replace

import pytest
import torch

from eyrie.models import sampling
from eyrie.models.attention import Span
from eyrie.models.backends.select import select_backend
from eyrie.models.backends.triton.fp8_linear import Fp8Linear
from eyrie.models.backends.triton.kernels import elementwise, filters, moe
from eyrie.models.kv_cache import AttentionRange, HeadShape
from eyrie.models.layers.moe import load_experts
from eyrie.models.loading.weights import Weights
from eyrie.models.quantization.rounding import quantize, round_to_fp8
from eyrie.models.sampling import SamplingMetadata, SamplingTensors
from tests.kit import delta_net
from tests.kit.attention import (
    BIDIRECTIONAL,
    WITHOUT_ROPE,
    attend_to_shared_kv,
    attend_without_rope,
    attention_spec,
    bidirectional_batches,
    make_attention,
)
from tests.kit.drafts import assert_drafts_are_sampled_as_the_target_would
from tests.kit.matrices import KINDS, random_matrix
from tests.kit.triton_device import DTYPES, GRAPHED, PLAIN, TRITON, assert_within_rounding

PAGE_SIZE, NUM_PAGES = 4, 160


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(
        PLAIN.device, dtype
    )


def pages(count, first):
    return random.Random(first).sample(range(first, first + count), count)


DECODING = [Span(301, 1, pages(76, 0))]  # its context is split between programs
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

    assert_within_rounding(elementwise.rms_norm(rows, scale, 0.1), norm(rows))
    total, normed = elementwise.add_and_norm(rows, more, scale, 0.1)
    assert_within_rounding(total, rows.float() + more)
    assert_within_rounding(normed, norm(rows.float() + more))
    assert_within_rounding(
        elementwise.silu_and_mul(wide), select_backend(PLAIN).silu_and_mul(wide.float())
    )
    plain, factor = select_backend(PLAIN), noise(1, dtype=dtype)
    assert_within_rounding(elementwise.gelu_and_mul(wide), plain.gelu_and_mul(wide.float()))
    assert_within_rounding(elementwise.soft_cap(wide.clone(), 2), plain.soft_cap(wide.float(), 2))
    assert_within_rounding(
        elementwise.norm_and_add(more, rows, scale, 0.1, None), more + norm(rows)
    )
    assert_within_rounding(
        elementwise.norm_and_add(more, rows, scale, 0.1, factor), (more + norm(rows)) * factor
    )


def attend(device_config, stored_as, spans, heads, attention_range, has_norms):
    """The attention's output, and the pool afterwards. Slots that hold no context hold NaN."""
    spec, head_dim = attention_spec(heads, attention_range), heads[2]
    scales = [1 + noise(n + 1, head_dim, dtype=stored_as)[0] / 4 for n in (0, 1)]
    run, pool = make_attention(
        device_config, spec, NUM_PAGES, PAGE_SIZE, scales if has_norms else None
    )
    for span in spans:
        slots = [span.pages[n // PAGE_SIZE] * PAGE_SIZE + n % PAGE_SIZE for n in range(span.start)]
        pool[slots] = device_config.put(noise(span.start, *pool.shape[1:], dtype=stored_as))
    shape = sum(span.length for span in spans), spec.heads.num_qkv_heads, head_dim
    return run(spans, device_config.put(noise(*shape, dtype=stored_as))), pool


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
    assert_attends_as_its_twin(TRITON, spans, (3, 1, 12), attention_range, False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [(2, 2, 32), (14, 2, 80)], ids=str)
def test_padded_attention_with_head_norms(heads, dtype):
    assert_attends_as_its_twin(
        replace(GRAPHED, dtype=dtype), MIXED[:2], heads, AttentionRange(), True
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", WITHOUT_ROPE)
def test_padded_latent_attention_and_relative_biases(case, dtype):
    own, length = pages(20, 0), 17 if case == "wide latent" else 70
    batches = [[Span(0, length, own)], [Span(0, 1, [30]), Span(length, 2, own)]]
    attended, expected = (
        attend_without_rope(device_config, *WITHOUT_ROPE[case], batches, dtype)
        for device_config in (replace(GRAPHED, dtype=dtype), PLAIN)
    )
    assert_within_rounding(attended, expected)


@pytest.mark.parametrize(
    "case",
    [pytest.param(n, marks=[] if n == "window" else pytest.mark.slow) for n in BIDIRECTIONAL],
)
def test_padded_bidirectional_attention(case):
    cache, extent = BIDIRECTIONAL[case]
    arguments = cache._replace(heads=HeadShape(3, 1, 14)), extent, bidirectional_batches(24)[:2]
    assert_within_rounding(*(attend_without_rope(each, *arguments) for each in (GRAPHED, PLAIN)))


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
    choices = TRITON.indices(CHOICES[case])
    rows, stack = noise(*choices.shape, 131, dtype=dtype), noise(5, 133, 131, dtype=dtype) / 8
    products = moe.grouped_matmul(rows, stack, moe.group_by_expert(choices, 5))
    by_all = torch.einsum("tki,eoi->tkeo", rows.float(), stack.float())
    assert_within_rounding(products, by_all.take_along_dim(choices[..., None, None], 2)[:, :, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_are_unharmed_by_padding_and_by_unchosen_weights(dtype):
    stacks = {"gate_up_proj": noise(5, 37, 42), "down_proj": noise(5, 21, 37)}
    stacks = {name: stack.to(dtype) / 8 for name, stack in stacks.items()}
    for stack in stacks.values():
        stack[2] = torch.nan
    fused, plain = (
        load_experts(Weights(stacks, select_backend(device_config)), 5, 37, 21, is_transposed=True)
        for device_config in (replace(TRITON, dtype=dtype), PLAIN)
    )
    choices = TRITON.indices(CHOICES["an unused expert"])
    rows = noise(len(choices), 1, 37, dtype=dtype)
    rows[-2], rows[-1] = 0, torch.nan
    rows = rows.expand(-1, 2, -1)
    assert_within_rounding(fused(rows, choices)[:-1], plain(rows[:-1].float(), choices[:-1]))


def test_padding_chooses_no_expert(monkeypatch):
    groups = []

    def group(*arguments):
        groups.append(moe.group_by_expert(*arguments))
        return groups[-1]

    monkeypatch.setattr("eyrie.models.backends.triton.moe.group_by_expert", group)
    pairs = [(noise(6, 4) + n, noise(4, 3) - n) for n in range(5)]
    backends = select_backend(GRAPHED), select_backend(PLAIN)
    fused, plain = (each.make_experts(pairs, 5, each.silu_and_mul) for each in backends)
    run = backends[0].make_runner(lambda _, hidden, choices: [fused(hidden, choices)])
    hidden, choices = noise(7, 2, 4) / 8, TRITON.indices([[0, 1]] * 5 + [[0, 4]] * 2)
    for count, expected in (7, [7, 5, 0, 0, 2]), (5, [5, 5, 0, 0, 0]):  # both are padded to 8
        inputs = hidden[:count], choices[:count]
        assert_within_rounding(run([], *inputs)[0], plain(*inputs))
        assert groups[-1].counts.tolist() == expected
    assert_within_rounding(fused(hidden, choices), plain(hidden, choices))  # outside any pass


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
    assert select_backend(TRITON).sample(logits, draws) == sampling.sample(logits.cpu(), draws)
    for device_config in TRITON, PLAIN:
        assert_drafts_are_sampled_as_the_target_would(select_backend(device_config), logits, draws)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bisection_keeps_the_tokens_that_sorting_does(dtype, monkeypatch):
    monkeypatch.setattr(filters, "_MAX_BLOCK", 512)  # so that a row takes several
    settings = [(1, 1, 1), (1, 1, 300), (1, 0.9, 0), (3, 0.5, 700), (1, 1, 9), (1, 0.8, 0)]
    settings += [(1, 1, 2), (1, 1, 3)]
    draws = [SamplingMetadata(range(1), *setting, 0) for setting in settings]
    params, logits = SamplingTensors.of(draws, TRITON), 3 * noise(len(draws), 1100, dtype=dtype)
    logits[4:6, 5:] = -torch.inf  # a grammar leaves fewer tokens than `top_k`
    logits[6] = 1  # the threshold lies between neighbouring floats
    logits[6, :2] += torch.finfo(dtype).eps
    logits[7, 0] = torch.inf
    expected = sampling.lowest_kept(logits.nan_to_num(posinf=1e30, neginf=-torch.inf), params)
    is_kept, should_be = (
        (logits.float() >= lowest) & (logits > -torch.inf)
        for lowest in (filters.lowest_kept(logits, params), expected)
    )
    assert torch.equal(is_kept, should_be)
    assert is_kept.sum(1)[[0, 4, 6]].tolist() == [1, 5, 2]


def test_bisection_ends_on_the_rubbish_in_a_padded_row():
    logits = noise(2, 50)
    logits[0], logits[1, ::2] = torch.nan, torch.nan
    params = SamplingTensors.of([SamplingMetadata(range(2), 1, 0.5, 4, 0)], TRITON)
    assert filters.lowest_kept(logits, params)[1] >= logits[1, 1::2].topk(4).values[-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "group_size"), [(3, 24), (70, 134)])
def test_a_quantised_matmul(kind, dtype, count, group_size):
    matrix, bias = random_matrix(kind, 37, 134, group_size), noise(37, dtype=dtype)
    hidden = noise(1, count, 134, dtype=dtype)
    actual = select_backend(replace(TRITON, dtype=dtype)).make_linear(matrix, bias)(hidden)
    assert_within_rounding(actual, select_backend(PLAIN).make_linear(matrix, bias)(hidden.float()))


@pytest.mark.parametrize("kind", KINDS)
def test_quantised_experts(kind):
    pairs = [
        (random_matrix(kind, 48, 38, 16, n), random_matrix(kind, 38, 24, 16, n)) for n in range(5)
    ]
    backends = map(select_backend, (TRITON, PLAIN))
    fused, plain = (each.make_experts(pairs, 5, each.gelu_and_mul) for each in backends)
    choices = TRITON.indices(CHOICES["an unused expert"])
    hidden = noise(*choices.shape, 38)
    assert_within_rounding(fused(hidden, choices), plain(hidden, choices))


def test_fp8_rounds_each_tokens_inputs_by_its_own_scale():
    matrix, device_config = (
        quantize(noise(32, 48).cpu(), "fp8"),
        replace(TRITON, quantization="fp8"),
    )
    if not Fp8Linear.can_run(matrix, device_config):
        pytest.skip("this GPU has no FP8 tensor cores")
    hidden, bias = noise(3, 48) * TRITON.put(torch.tensor([[1], [1e-4], [0]])), noise(32) * 1e-4
    codes, scales = round_to_fp8(hidden)
    expected = select_backend(PLAIN).make_linear(matrix, bias)(codes.float() * scales)
    actual = select_backend(device_config).make_linear(matrix, bias)(hidden)
    # FP8 tensor cores sum in fewer bits than float32, so a small result is not relatively exact.
    assert ((actual - expected).abs() <= 2e-3 * expected.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize(
    "device_config",
    [
        pytest.param(GRAPHED, id="padded"),
        pytest.param(replace(TRITON, dtype=torch.float16), id="float16", marks=pytest.mark.slow),
        pytest.param(replace(GRAPHED, dtype=torch.bfloat16), id="bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_the_delta_net_and_the_slots_that_it_writes(device_config):
    """The convolution's outputs are rounded to 16 bits, and the norm magnifies a small result."""
    shape, dtype = delta_net.ODD._replace(num_key_heads=1, num_value_heads=2), device_config.dtype
    (actual, pool), (expected, own) = (
        delta_net.run_batches(each, shape, dtype) for each in (device_config, PLAIN)
    )
    tolerance = max(1e-4, 16 * torch.finfo(dtype).eps)
    for pair in (actual.float(), expected), (pool.matrices[0], own.matrices[0]):
        torch.testing.assert_close(*pair, atol=tolerance, rtol=tolerance, equal_nan=False)
    assert torch.equal(pool.inputs[0].float().nan_to_num(99), own.inputs[0].nan_to_num(99))


@pytest.mark.parametrize("heads", [HeadShape(6, 2, 14), HeadShape(8, 1, 512)], ids=str)
def test_attention_to_another_layers_kv(heads):
    spans = [Span(0, 7, [3, 1]), Span(0, 2, [2])]
    assert_within_rounding(*(attend_to_shared_kv(each, heads, spans) for each in (GRAPHED, PLAIN)))
