"""Each C kernel against its torch reference, on odd shapes and with a team of threads."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from eyrie.models import sampling
from eyrie.models.attention import AttentionInputs, CacheAccess, ForwardContext, Span
from eyrie.models.backends.cpu import abi, build, elementwise, vision_tower
from eyrie.models.backends.cpu.linear import WEIGHT_DTYPES, PackedLinear
from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import AttentionRange, HeadShape, KVCacheSpec
from eyrie.models.kv_layout import KVLayout
from eyrie.models.layers.decoder_layer import DecoderLayer
from eyrie.models.layers.mlp import DenseMlpSpec
from eyrie.models.loading.weights import Weights
from eyrie.models.recurrence import Snapshot, StateSpan
from eyrie.models.rope import QueryScaling
from eyrie.models.sampling import SamplingMetadata
from eyrie.models.spec import DecoderSpec, LayerSpec
from eyrie.models.state_cache import StateShape
from tests.kit import delta_net
from tests.kit.attention import (
    BIDIRECTIONAL,
    WITHOUT_ROPE,
    allocate,
    attend_to_shared_kv,
    attend_without_rope,
    attention_spec,
    bidirectional_batches,
    make_attention,
)
from tests.kit.drafts import assert_drafts_are_sampled_as_the_target_would
from tests.kit.matrices import KINDS, random_matrix
from tests.kit.oracle import assert_same

CPU, PLAIN = DeviceConfig.on_cpu("auto"), DeviceConfig.on_cpu("float32")
PAGE_SIZE, NUM_PAGES = 5, 200


def forget_the_library():
    for cached in abi.obstacle, abi.library, abi._load:
        cached.cache_clear()


def processor_variants():
    """Compiler flags for the kinds of processor whose code can run on this one.

    The compiler splits vectors that are too wide, so AVX-512's layout is tested without it.
    """
    (own,) = build.processor_flags()
    plain, is_wide = own.partition("+")[0], "x86_64_v4" in own
    yield pytest.param([own], id="this processor")
    yield pytest.param(["-mcpu=x86_64_v3"] if is_wide else [plain, "-DLANES=16"], id="other width")
    rarer = (
        [[plain], [own, "-DLANES=8"], ["-mcpu=x86_64_v3", "-DLANES=16"]] if is_wide else [[plain]]
    )
    yield from (pytest.param(f, id=" ".join(f), marks=pytest.mark.slow) for f in rarer)


@pytest.fixture(scope="module", autouse=True, params=list(processor_variants()))
def processor(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(abi, "processor_flags", lambda: request.param)
        forget_the_library()
        abi.library().resize_thread_pool(3)
        yield
    forget_the_library()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("count", "fed", "out"),
    [(0, 3, 2), (1, 1, 1), (4, 576, 960), (5, 17, 9), (203, 33, 65), (97, 2999, 403)],
)
def test_a_product_gives_float32s_answer(dtype, count, fed, out):
    weight, bias = (noise(out, fed) / fed**0.5).to(dtype), noise(out).to(dtype)
    packed, given = select_backend(CPU).make_linear(weight, bias), noise(fed, count).T
    assert isinstance(packed, PackedLinear)
    assert_same(packed(given), select_backend(PLAIN).make_linear(weight, bias)(given))


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
def test_no_weight_is_rounded(dtype):
    finfo = torch.finfo(dtype)
    weight = torch.tensor([[finfo.max, -finfo.tiny, 1 + finfo.eps]], dtype=dtype)
    assert torch.equal(PackedLinear(weight, None)(torch.eye(3)), weight.float().T)


def test_a_row_gets_the_same_bits_in_any_batch_and_from_any_thread():
    product, given = PackedLinear(noise(403, 2999).bfloat16(), None), noise(200, 2999)
    with ThreadPoolExecutor(3) as threads:
        alone = torch.cat(list(threads.map(product, given.split(1))))
    assert torch.equal(product(given), alone)


SHAPES = [(1, 9, 3, 9), (4, 576, 70, 64), (7, 70, 33, 24), (13, 100, 65, 32), (103, 2999, 37, 128)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "fed", "out", "group_size"), SHAPES)
def test_a_quantised_matmul_equals_the_dequantised_one_bit_for_bit(
    kind, count, fed, out, group_size
):
    matrix, bias, given = random_matrix(kind, out, fed, group_size), noise(out), noise(count, fed)
    linear = PackedLinear(matrix, bias)
    assert torch.equal(linear(given), PackedLinear(matrix.dequantize(), bias)(given))
    assert torch.equal(linear(given)[-1:], linear(given[-1:]))


@pytest.mark.parametrize("kind", ["int8", "int4", "int4 with zero points"])
@pytest.mark.parametrize(("count", "fed", "out", "group_size"), SHAPES[:2] + SHAPES[3:])
def test_an_integer_matmul(kind, count, fed, out, group_size):
    matrix, bias, given = random_matrix(kind, out, fed, group_size), noise(out), noise(count, fed)
    given[0, :32], given[-1, -32:] = 0, -1
    blocks = F.pad(given, (0, -fed % 32)).unflatten(1, (-1, 32))
    largest = blocks.abs().amax(2, keepdim=True).clamp(min=1e-9)
    if kind == "int8" and abi.library().sums_pairs:
        pair_sums = blocks[..., ::2] + blocks[..., 1::2]
        largest = largest.maximum(pair_sums.abs().amax(2, keepdim=True))
    codes = (blocks * largest.new_tensor(127).div(largest)).round()
    rounded = (codes * largest / 127).flatten(1)[:, :fed]
    linear = PackedLinear(matrix, bias, may_round_inputs=True)
    assert_same(linear(given), F.linear(rounded, matrix.dequantize(), bias))
    with ThreadPoolExecutor(3) as threads:
        assert torch.equal(linear(given), torch.cat(list(threads.map(linear, given.split(1)))))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_largest_weights_and_inputs_overflow_no_integer_sum(kind):
    matrix = random_matrix(kind, 2, 64, 32)
    matrix.codes[0], matrix.codes[1] = 255, 0
    given = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, 0.5]]).repeat(1, 32)
    out = PackedLinear(matrix, None, may_round_inputs=True)(given)
    torch.testing.assert_close(out, given @ matrix.dequantize().T, rtol=0.01, atol=0)


@pytest.mark.parametrize("given", [torch.ones(2, 4), torch.ones(2, 3).double()])
def test_rows_of_another_width_or_type_never_reach_c(given):
    with pytest.raises(ValueError, match=r"float32 \[2, 3\]"):
        PackedLinear(noise(5, 3), None)(given)


@pytest.mark.parametrize("width", [1, 37, 1100])
def test_row_kernels(width):
    wide, scale = 4 * noise(19, 2 * width), noise(width)
    wide[:4, 0] = torch.tensor([0, -200, 200, 1e-30])
    half = wide[:, :width]
    close = torch.testing.assert_close
    close(elementwise.rms_norm(half, scale, 0.1), torch.rms_norm(half, (width,), scale, 0.1))
    shift = noise(2, width)[0]
    close(
        elementwise.layer_norm(half, scale, shift, 0.1),
        F.layer_norm(half, (width,), scale, shift, 0.1),
    )
    close(elementwise.silu_and_mul(wide), select_backend(PLAIN).silu_and_mul(wide))
    plain, other = select_backend(PLAIN), wide[:, width:]
    close(elementwise.gelu_and_mul(wide), plain.gelu_and_mul(wide))
    close(elementwise.soft_cap(wide.clone(), 30), plain.soft_cap(wide, 30))
    for factor in None, torch.tensor([0.7]):
        given = other, half, scale, 0.1, factor
        close(elementwise.norm_and_add(*given), plain.norm_and_add(*given))
    close(elementwise.gelu(half), F.gelu(half, approximate="tanh"))


def pages(count, first):
    return random.Random(first).sample(range(first, first + count), count)


@pytest.mark.parametrize("changes", [{}, {"scale": 1.3, "query_scaling": QueryScaling(0.1, 7, 1)}])
def test_a_rotation(changes):
    spec = attention_spec((6, 2, 38))
    positions = (noise(33, 4).abs() * 10 ** torch.linspace(0, 5, 33)[:, None]).long()
    rope_spec = replace(spec.rope, **changes)
    ropes = (select_backend(each).get_rope(rope_spec, spec.heads) for each in (CPU, PLAIN))
    torch.testing.assert_close(*(rope(positions) for rope in ropes))


def attend(device_config, spec, batches, has_norms=False):
    """The attention's output for each batch in turn. Slots that hold no context hold NaN."""
    scales = [1 + noise(n + 1, spec.heads.head_dim)[0] / 4 for n in (0, 1)]
    run, _ = make_attention(
        device_config, spec, NUM_PAGES, PAGE_SIZE, scales if has_norms else None
    )
    sequence = noise(300, spec.heads.num_qkv_heads, spec.heads.head_dim)
    return torch.cat(
        [run(spans, torch.cat([sequence[s.start : s.end] for s in spans])) for spans in batches]
    )


@pytest.mark.parametrize(
    "attention_range",
    [AttentionRange(), AttentionRange(window=6), AttentionRange(block=50)],
    ids=str,
)
@pytest.mark.parametrize("heads", [(3, 1, 14), (2, 2, 64), (14, 2, 80), (40, 1, 2)], ids=str)
def test_attention_over_the_keys_that_it_stored(heads, attention_range):
    long, short, with_image = pages(60, 0), pages(20, 60), pages(7, 80)
    batches = [
        [Span(0, 258, long), Span(0, 70, short), Span(0, 5, with_image)],
        [Span(258, 1, long)],
        [
            Span(0, 1, [90]),
            Span(70, 4, short, window_lag=2),
            Span(5, 23, with_image, grids=[(7, 2, 3)]),
        ],
    ]
    case = attention_spec(heads, attention_range), batches, heads[1] == 2
    assert_same(attend(CPU, *case), attend(PLAIN, *case))


@pytest.mark.parametrize("attention_range", [AttentionRange(), AttentionRange(window=60)], ids=str)
def test_a_token_attends_to_the_same_bits_however_its_sequence_is_cut(attention_range):
    spec, own = attention_spec((6, 2, 16), attention_range), pages(30, 0)
    whole, *cuts = (
        attend(CPU, spec, [[Span(start, size, own)] for start in range(0, 140, size)])
        for size in (140, 1, 4, 7)
    )
    assert all(torch.equal(cut, whole) for cut in cuts)


@pytest.mark.parametrize("case", WITHOUT_ROPE)
def test_latent_attention_and_relative_biases_however_a_sequence_is_cut(case):
    own, other = pages(30, 0), pages(4, 30)
    whole = [[Span(0, 140, own), Span(0, 9, other)]]
    attended = attend_without_rope(CPU, *WITHOUT_ROPE[case], whole)
    assert_same(attended, attend_without_rope(PLAIN, *WITHOUT_ROPE[case], whole))
    for size in 1, 7:
        chunks = [[Span(start, size, own)] for start in range(0, 140, size)]
        assert torch.equal(attend_without_rope(CPU, *WITHOUT_ROPE[case], chunks), attended[:140])


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", WITHOUT_ROPE)
def test_a_16_bit_cache_rounds_as_torch_does_and_changes_nothing_else(case, kv_dtype):
    own, narrow = pages(30, 0), CPU.with_kv_cache_dtype(kv_dtype)
    batches = [[Span(0, 140, own), Span(0, 9, pages(4, 30))], [Span(140, 1, own)]]
    arguments = *WITHOUT_ROPE[case], batches
    expected = attend_without_rope(PLAIN.with_kv_cache_dtype(kv_dtype), *arguments)
    assert_same(attend_without_rope(narrow, *arguments), expected)
    rounded = (attend_without_rope(each, *arguments, narrow.kv_dtype) for each in (narrow, CPU))
    assert torch.equal(*rounded)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_cache_saturates_and_rounds_ties_to_even(dtype):
    device_config, finfo = replace(CPU, kv_cache_dtype=dtype), torch.finfo(dtype)
    values = torch.tensor([[[1e6, -1e6, 1 + finfo.eps / 2, 1 + 3 * finfo.eps / 2, 1e-7]]])
    kv = allocate(device_config, [KVCacheSpec(HeadShape(1, 1, 5))], 1, PAGE_SIZE)
    metadata = select_backend(device_config).attention_metadata(kv, [Span(0, 1, [0])])
    attended = metadata.store_and_attend(0, AttentionInputs(values, values, values, 1.0))
    assert torch.equal(attended, values[0].clamp(finfo.min, finfo.max).to(dtype).float())


@pytest.mark.parametrize("case", BIDIRECTIONAL)
def test_bidirectional_attention(case):
    arguments = *BIDIRECTIONAL[case], bidirectional_batches()
    assert_same(attend_without_rope(CPU, *arguments), attend_without_rope(PLAIN, *arguments))


def test_each_head_has_its_own_matrix():
    weight, heads = noise(3, 19, 13).bfloat16(), noise(7, 3, 13)
    expected = torch.einsum("hoi,thi->tho", weight.float(), heads)
    for device_config in CPU, PLAIN:
        assert_same(select_backend(device_config).make_head_linear(weight)(heads), expected)


def test_a_range_that_ends_after_its_span_never_reaches_c():
    with pytest.raises(ValueError, match="ends after its span"):
        attend(CPU, attention_spec((1, 1, 2)), [[Span(0, 2, [0], bidirectional=[(1, 3)])]])


@pytest.mark.parametrize("span", [Span(4, 2, [0]), Span(0, 1, [NUM_PAGES]), Span(0, 1, [-1])])
def test_a_span_outside_its_pages_never_reaches_c(span):
    with pytest.raises(ValueError, match="outside"):
        attend(CPU, attention_spec((1, 1, 2)), [[span]])


def test_a_towers_attention():
    queries, keys, values = noise(3, 2, 101, 3, 18).transpose(2, 3)
    expected = F.scaled_dot_product_attention(queries, keys, values, scale=0.3).transpose(1, 2)
    assert_same(vision_tower.attend_unmasked(queries, keys, values, 0.3), expected)


class Invented(Weights):
    def stored(self, name, *shape):
        return (noise(len(self.prefix + name), *shape)[0] / 4).bfloat16()


def test_fused_layers_do_what_their_parts_do():
    attention = attention_spec((4, 2, 10), qkv_bias=True, out_bias=True, head_norm="learnt")
    mlps = DenseMlpSpec(45, bias=True), DenseMlpSpec(70)
    spec = DecoderSpec(0, 21, 0.1, 0, tuple(LayerSpec(attention, mlp) for mlp in mlps))
    hidden, spans = noise(12, spec.hidden_size), [Span(0, 9, [3, 1]), Span(0, 3, [0])]

    def run(device_config, is_fused):
        backend = select_backend(device_config)
        (kv,) = KVLayout.single(spec.caches).allocate(range(2), NUM_PAGES, PAGE_SIZE, device_config)
        first, second = (DecoderLayer(Invented({}, backend), spec, number) for number in (0, 1))

        def forward(metadata):
            context = ForwardContext(*metadata)
            if is_fused:
                return backend.fuse_layers([first.as_dense(), second.as_dense()], kv)(
                    hidden, context
                )
            return second(first(hidden, context), context)

        return backend.make_runner(forward)([CacheAccess(kv, spans)])

    assert torch.equal(run(CPU, True), run(CPU, False))
    assert_same(run(CPU, True), run(PLAIN, False))


@pytest.mark.parametrize("vocab_size", [7, 5003])
def test_a_seed_draws_the_tokens_that_it_does_in_torch(vocab_size):
    settings = [(0, 1, 0), (1e-40, 0.5, 3), (1, 1, 0), (0.6, 1, 5), (2, 0.7, 0), (0.8, 0.9, 40)]
    settings += [(1, 1e-12, 0), (1, 1, 10**6), (50, 1, 0), (0.1, 1, 0)]
    seeds = [0, 1, -1, 2**63, 2**64 - 1, 12345, 7, 8, 9, 10]
    draws = [
        SamplingMetadata(range(100 * n, 100 * n + 40), *how, seeds[n])
        for n, how in enumerate(settings)
    ]
    draws += [
        SamplingMetadata(range(40), 0.7, 1, 0, 3, min_p=0.3),
        SamplingMetadata(range(40), 2, 0.9, 50, 4, min_p=1),
    ]
    logits = noise(40 * len(draws), vocab_size).half().float() - 5  # some are tied
    logits[0, [3, -1]] = 9
    assert select_backend(CPU).sample(logits, draws) == sampling.sample(logits, draws)
    assert_drafts_are_sampled_as_the_target_would(select_backend(CPU), logits, draws)


@pytest.mark.parametrize(
    "shape", [delta_net.ODD, StateShape(1, 1, 1, 1, 1), StateShape(1, 3, 128, 128, 2)], ids=str
)
def test_the_delta_net_and_the_slots_that_it_writes(shape):
    (actual, pool), (expected, own) = (delta_net.run_batches(d, shape) for d in (CPU, PLAIN))
    assert_same(actual, expected)
    assert torch.equal(pool.inputs[0].nan_to_num(99), own.inputs[0].nan_to_num(99))


def test_the_delta_net_gives_a_token_the_same_bits_after_chunks_replays_and_checkpoints():
    run, _ = delta_net.make_delta_net(CPU, delta_net.ODD)
    right, wrong = (delta_net.projections(delta_net.ODD, 20, seed) for seed in (0, 1))
    expected = run([StateSpan(20, None, 0)], *right)
    # Each step's first position, its number of right tokens, and its span.
    steps = [
        (0, 2, StateSpan(2, None, 1)),
        (2, 4, StateSpan(6, 1, 1, num_drafts=5)),
        (6, 1, StateSpan(3, 1, 1, num_replayed=3, num_drafts=2, checkpoints=[Snapshot(2, 2)])),
        (7, 13, StateSpan(13, 1, 1)),
        (5, 15, StateSpan(15, 2, 3)),
    ]
    for start, count, span in steps:
        inputs = (
            torch.cat([b[:3], a[start : start + count], b[: span.length - count]])
            for a, b in zip(right, wrong, strict=True)
        )
        actual = run([StateSpan(3, None, 4), span], *inputs)[3:]
        assert torch.equal(actual[:count], expected[start : start + count])


@pytest.mark.parametrize(
    "span",
    [
        StateSpan(1, None, delta_net.NUM_SLOTS),
        StateSpan(1, delta_net.NUM_SLOTS, 0),
        StateSpan(1, 0, 0, num_replayed=delta_net.MAX_DRAFTS + 1),
        StateSpan(9, 0, 0, num_drafts=delta_net.MAX_DRAFTS + 1),
        StateSpan(2, 0, 0, num_drafts=1, checkpoints=[Snapshot(2, 1)]),
    ],
)
def test_a_span_outside_the_state_pool_is_refused(span):
    run, _ = delta_net.make_delta_net(CPU, delta_net.ODD)
    with pytest.raises(ValueError, match="does not fit 12 slots with room for 5 drafts"):
        run([span], *delta_net.projections(delta_net.ODD, span.length))


@pytest.mark.parametrize("heads", [HeadShape(6, 2, 14), HeadShape(8, 1, 512)], ids=str)
def test_attention_to_another_layers_kv(heads):
    spans = [Span(0, 37, pages(10, 0)), Span(0, 2, [20])]
    attended = (attend_to_shared_kv(each, heads, spans) for each in (DeviceConfig.on_cpu(), PLAIN))
    torch.testing.assert_close(*attended, atol=1e-4, rtol=0)
