"""Each C kernel against its twin in plain torch, on odd shapes and with a team of threads."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from eyrie.models import sampling
from eyrie.models.backends.cpu import abi, build
from eyrie.models.backends.cpu import elementwise as rows
from eyrie.models.backends.cpu import sampling as draw
from eyrie.models.backends.cpu import vision_tower as tower
from eyrie.models.backends.cpu.attention import CpuAttentionMetadata
from eyrie.models.backends.cpu.fused_layers import FusedLayers
from eyrie.models.backends.cpu.linear import FORMATS, PackedLinear
from eyrie.models.backends.reference.linear import PlainLinear, make_linear
from eyrie.models.backends.reference.rope import Rotary
from eyrie.models.backends.runner import make_runner
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import PagedKV, Span
from eyrie.models.layers import mlp
from eyrie.models.layers.decoder_layer import QKV, DecoderLayer, RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.sampling import SamplingMetadata
from eyrie.models.spec import AttentionRange, DecoderSpec, LayerSpec, QueryScaling, RopeSpec
from tests.kit.oracle import assert_same

NATIVE, PLAIN = DeviceConfig.on_cpu("auto"), DeviceConfig.on_cpu("float32")
PAGE_SIZE, NUM_PAGES = 5, 200


def forget_the_library():
    for cached in abi.obstacle, abi.library, abi._load:
        cached.cache_clear()


@pytest.fixture(scope="module", autouse=True, params=[8, 16], ids="{} lanes".format)
def lanes(request):
    """The compiler splits vectors that are too wide, so AVX-512's layout is tested without it."""
    flags = [*build.processor_flags(), f"-DLANES={request.param}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(abi, "processor_flags", lambda: flags)
        forget_the_library()
        abi.library().resize_thread_pool(3)
        assert abi.panel_width() == 2 * request.param
        yield
    forget_the_library()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("count", "fed", "out"),
    [(0, 3, 2), (1, 1, 1), (4, 576, 960), (5, 17, 9), (203, 33, 65), (97, 2999, 403)],
)
def test_a_product_gives_float32s_answer(dtype, count, fed, out):
    weight, bias = (noise(out, fed) / fed**0.5).to(dtype), noise(out).to(dtype)
    packed, given = make_linear(weight, bias, NATIVE), noise(fed, count).T
    assert isinstance(packed, PackedLinear)
    assert_same(packed(given), PlainLinear(weight.float(), bias.float())(given))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_no_weight_is_rounded(dtype):
    finfo = torch.finfo(dtype)
    weight = torch.tensor([[finfo.max, -finfo.tiny, 1 + finfo.eps]], dtype=dtype)
    assert torch.equal(PackedLinear(weight, None)(torch.eye(3)), weight.float().T)


def test_a_row_gets_the_same_bits_in_any_batch_and_from_any_thread():
    product, given = PackedLinear(noise(403, 2999).bfloat16(), None), noise(200, 2999)
    with ThreadPoolExecutor(3) as threads:
        alone = torch.cat(list(threads.map(product, given.split(1))))
    assert torch.equal(product(given), alone)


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
    close(rows.rms_norm(half, scale, 0.1), torch.rms_norm(half, (width,), scale, 0.1))
    shift = noise(2, width)[0]
    close(rows.layer_norm(half, scale, shift, 0.1), F.layer_norm(half, (width,), scale, shift, 0.1))
    close(rows.silu_and_mul(wide), mlp.silu_and_mul(wide))
    close(rows.gelu(half), F.gelu(half, approximate="tanh"))


def pages(count, first):
    return random.Random(first).sample(range(first, first + count), count)


def describe(heads, attention_range=AttentionRange(), **options):  # noqa: B008 - a tuple
    half = heads[2] // 2
    rotary = RopeSpec(tuple(0.7**n for n in range(half)), axes=tuple(n % 4 for n in range(half)))
    layer = LayerSpec(mlp.DenseMlpSpec(45, bias=True), rotary, attention_range, **options)
    return DecoderSpec(0, 21, *heads, 0.1, 0, (layer,))


@pytest.mark.parametrize("changes", [{}, {"scale": 1.3, "query_scaling": QueryScaling(0.1, 7, 1)}])
def test_a_rotation(changes):
    spec = describe((6, 2, 38))
    layer = replace(spec.layers[0], rotary=replace(spec.layers[0].rotary, **changes))
    positions = (noise(33, 4).abs() * 10 ** torch.linspace(0, 5, 33)[:, None]).long()
    turns = (Rotary(replace(spec, layers=(layer,)), range(1), each) for each in (NATIVE, PLAIN))
    torch.testing.assert_close(*(turn(positions) for turn in turns))


def attend(device_config, spec, batches, has_norms=False):
    """What each batch in turn attends to. Slots that hold no context hold NaN."""
    kv = PagedKV(spec, range(1), NUM_PAGES, PAGE_SIZE, device_config)
    kv.pools[0].fill_(torch.nan)
    scales = {f"{n}.weight": 1 + noise(n + 1, spec.head_dim)[0] / 4 for n in (0, 1)}
    norms = [RMSNorm(Weights(scales, device_config), name, spec.head_dim, 0.1) for name in "01"]
    turns = Rotary(spec, range(1), device_config)
    sequence = noise(300, spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim)

    def step(packings, given):
        heads = QKV(given, spec.num_heads, has_norms and norms, turns(packings[0].positions)[0])
        return packings[0].attend(0, heads)

    run = make_runner(step, kv)
    return torch.cat(
        [run([spans], torch.cat([sequence[s.start : s.end] for s in spans])) for spans in batches]
    )


@pytest.mark.parametrize(
    "attention_range",
    [AttentionRange(), AttentionRange(window=6), AttentionRange(block=50)],
    ids=str,
)
@pytest.mark.parametrize("heads", [(3, 1, 14), (2, 2, 64), (14, 2, 80), (40, 1, 2)], ids=str)
def test_attention_over_the_keys_that_it_stored(heads, attention_range):
    long, short, pictured = pages(60, 0), pages(20, 60), pages(7, 80)
    batches = [
        [Span(0, 258, long), Span(0, 70, short), Span(0, 5, pictured)],
        [Span(258, 1, long)],
        [
            Span(0, 1, [90]),
            Span(70, 4, short, window_lag=2),
            Span(5, 23, pictured, grids=[(7, 2, 3)]),
        ],
    ]
    case = describe(heads, attention_range), batches, heads[1] == 2
    assert_same(attend(NATIVE, *case), attend(PLAIN, *case))


@pytest.mark.parametrize("attention_range", [AttentionRange(), AttentionRange(window=60)], ids=str)
def test_a_token_attends_to_the_same_bits_however_its_sequence_is_cut(attention_range):
    spec, own = describe((6, 2, 16), attention_range), pages(30, 0)
    whole, *cuts = (
        attend(NATIVE, spec, [[Span(start, size, own)] for start in range(0, 140, size)])
        for size in (140, 1, 4, 7)
    )
    assert all(torch.equal(cut, whole) for cut in cuts)


@pytest.mark.parametrize("span", [Span(4, 2, [0]), Span(0, 1, [NUM_PAGES]), Span(0, 1, [-1])])
def test_a_span_outside_its_pages_never_reaches_c(span):
    with pytest.raises(ValueError, match="outside"):
        attend(NATIVE, describe((1, 1, 2)), [[span]])


def test_a_towers_attention():
    queries, keys, values = noise(3, 2, 101, 3, 18).transpose(2, 3)
    expected = F.scaled_dot_product_attention(queries, keys, values, scale=0.3).transpose(1, 2)
    assert_same(tower.attend_everywhere(queries, keys, values, 0.3), expected)


class Invented(Weights):
    def stored(self, name, *shape):
        return (noise(len(self.prefix + name), *shape)[0] / 4).bfloat16()


def test_whole_layers_do_what_their_parts_do():
    spec = describe((4, 2, 10), qkv_bias=True, out_bias=True, head_norm="learnt")
    spec = replace(spec, layers=(*spec.layers, replace(spec.layers[0], mlp=mlp.DenseMlpSpec(70))))
    hidden, spans = noise(12, spec.hidden_size), [Span(0, 9, [3, 1]), Span(0, 3, [0])]

    def run(device_config, is_whole):
        kv = PagedKV(spec, range(2), NUM_PAGES, PAGE_SIZE, device_config)
        first, second = (
            DecoderLayer(Invented({}, device_config), spec, number) for number in (0, 1)
        )
        cos_sin = Rotary(spec, range(2), PLAIN)(CpuAttentionMetadata(kv, spans).positions)[0]

        def step(packings):
            if is_whole:
                return FusedLayers.of([first, second], kv)(hidden, cos_sin, *packings)
            return second(first(hidden, cos_sin, *packings), cos_sin, *packings)

        return make_runner(step, kv)([spans])

    assert torch.equal(run(NATIVE, True), run(NATIVE, False))
    assert_same(run(NATIVE, True), run(PLAIN, False))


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
    assert draw.sample(logits, draws) == sampling.sample(logits, draws)
