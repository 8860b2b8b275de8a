"""How a GPU's attention is divided among programs, and what it does with a narrower KV cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eyrie.models.attention import QKV, AttentionInputs, CacheAccess, Span
from eyrie.models.backends.select import select_backend
from eyrie.models.backends.triton import tiling
from eyrie.models.backends.triton.attention import MetadataLayout
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import AttentionRange, HeadShape, KVCacheSpec
from tests.kit.attention import (
    WITHOUT_ROPE,
    allocate,
    attend_to_shared_kv,
    attend_without_rope,
    attention_spec,
)
from tests.kit.marks import slow
from tests.kit.triton_device import (
    GRAPHED,
    PLAIN,
    TRITON,
    assert_within_rounding,
    split_short_contexts,
)
from tests.models.backends.test_triton import assert_attends_as_its_twin, noise, pages

QWEN3_8B = HeadShape(32, 8, 128)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class H100(DeviceConfig):
    num_multiprocessors = 132


def plan(spans, size, heads=QWEN3_8B, device_config=None):
    """Each launch with its entries that are not padding, and the tokens' merges."""
    device_config = device_config or H100(torch.device("meta"), torch.bfloat16)
    kv = allocate(device_config, [KVCacheSpec(heads)], 1, 16)
    layout = MetadataLayout(CacheAccess(kv, spans), size)
    sections = layout._sections(layout.pack(spans))
    entries = [tiling.Entry(*each[each[:, 1] > 0].T) for each in sections.entries]
    return list(zip(tiling.choose_launches(kv, size), entries, strict=True)), sections.merges


def after(context, length):
    return Span(context, length, np.zeros(-(-(context + length) // 16), np.int32))


def test_a_long_context_is_split_whatever_is_beside_it():
    ((_, short), (_, long)), _ = plan([after(32_000, 4), *[after(100, 4)] * 8], 48)
    assert short.num_splits.tolist() == [96] * 96 + [1] * 8
    assert len(long.split) == 0


def test_a_chunk_gets_large_tiles_which_are_split_only_if_they_are_few():
    ((_, short), (_, long)), _ = plan([after(30_000, 250), after(100, 4)], 256)
    assert short.num_tokens.tolist() == [4]
    assert long.num_tokens[long.split == 0].tolist() == [32] * 7 + [26]
    assert set(long.num_splits) == {4}
    (_, (_, long)), _ = plan([after(30_000, 2048)], 2048)
    assert set(long.num_splits) == {1}


def test_contexts_that_fill_the_gpu_by_themselves_are_not_split():
    ((_, short), _), _ = plan([after(4000, 4)] * 64, 256)
    assert set(short.num_splits) == {1}


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 700, 9000, 200_000]), st.integers(1, 140)),
        min_size=1,
        max_size=20,
    ),
    st.sampled_from([QWEN3_8B, HeadShape(7, 1, 64), HeadShape(2, 2, 256), HeadShape(40, 1, 512)]),
)
def test_any_batch_fits_its_tables_and_no_two_results_share_a_part(shapes, heads):
    spans = [after(*shape) for shape in shapes]
    size = sum(span.length for span in spans)
    launches, merges = plan(spans, size, heads)
    written = [[] for _ in range(size)]
    for _, entries in launches:
        for first, count, *_, num_splits, first_part, split in np.transpose(entries).tolist():
            for token in range(count):
                written[first + token].append(first_part + token * num_splits + split)
    assert written == [list(range(first, first + count)) for first, count in merges.tolist()]
    assert all(written)
    parts = [part for own in written if own[1:] for part in own]
    assert len(set(parts)) == len(parts)
    assert max(parts, default=0) < sum(launch.num_parts for launch, _ in launches)


@pytest.fixture
def small_splits(monkeypatch):
    split_short_contexts(monkeypatch)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize(
    "attention_range",
    [AttentionRange(), AttentionRange(window=70), slow(AttentionRange(block=80))],
    ids=str,
)
def test_split_contexts_and_unmasked_blocks_in_both_launches(attention_range):
    spans = [Span(5, 2, [90, 91]), Span(141, 3, pages(36, 0)), Span(65, 23, pages(22, 40))]
    launches, _ = plan(spans, 32, HeadShape(3, 1, 12), GRAPHED)
    assert all(entries.num_splits.max() > 1 for _, entries in launches)
    assert_attends_as_its_twin(GRAPHED, spans, (3, 1, 12), attention_range, False)


@pytest.mark.usefixtures("small_splits")
def test_a_graph_takes_a_split_batch_and_then_a_whole_one():
    """The splits are planned for the full layer, so some of the other layer's are empty."""
    full = KVCacheSpec(HeadShape(6, 2, 14))
    caches = [full, full._replace(attention_range=AttentionRange(window=5))]

    def forward(metadata, heads):
        inputs = AttentionInputs(*heads.split([6, 2, 2], 1), 0.3)
        return [torch.cat([metadata[0].store_and_attend(layer, inputs) for layer in (0, 1)], 1)]

    def run(device_config):
        kv = allocate(device_config, caches, 16, 4)
        for pool in kv.pools.values():
            pool.copy_(noise(*pool.shape))
        runner = select_backend(device_config).make_runner(forward)
        accesses = ([CacheAccess(kv, [Span(start, 2, pages(16, 0))])] for start in (60, 3))
        return torch.cat([runner(each, noise(2, 10, 14))[0] for each in accesses])

    assert_within_rounding(run(GRAPHED), run(PLAIN))


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize("window_lag", [0, 1])
def test_a_chain_that_is_planned_once_takes_the_same_steps(window_lag):
    spec = attention_spec((2, 1, 8), AttentionRange(window=40))
    spans = [Span(47, 1, pages(13, 1), [(1, 2, 2)], window_lag), Span(1, 1, [0], (), window_lag)]

    def run(device_config):
        backend, kv = select_backend(device_config), allocate(device_config, [spec.cache], 14, 4)
        kv.pools[0].copy_(noise(*kv.pools[0].shape))
        rope = backend.get_rope(spec.rope, spec.heads)

        def forward(all_metadata, heads):
            steps = zip(all_metadata, heads.unbind(1), strict=False)
            return [own.attend(0, QKV(h, 2, None, rope(own.positions))) for own, h in steps]

        runner = backend.make_runner(forward)
        chains = [runner([CacheAccess(kv, spans, count)], noise(2, 3, 4, 8)) for count in (1, 3)]
        return torch.cat([*chains[0], *chains[1]])

    assert_within_rounding(run(GRAPHED), run(PLAIN))


@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2, torch.float16], ids=str)
def test_every_value_is_rounded_and_read_as_torch_does(kv_dtype):
    """A sequence's first token attends only to itself, and so gets its own value back."""
    codes = torch.arange(128, dtype=torch.uint8).view(E5M2 if kv_dtype == E5M2 else E4M3)
    exact = codes.float().nan_to_num(1e9, 1e9)
    ties = (exact + exact.roll(-1)) / 2
    numbers = torch.stack([exact, ties, ties * 1.001, ties * 0.999])
    values = PLAIN.put(torch.cat([numbers, -numbers]))[:, None]
    spans = [Span(0, 1, [page]) for page in range(len(values))]

    def forward(metadata, values):
        zeros = torch.zeros_like(values)
        return [metadata[0].store_and_attend(0, AttentionInputs(zeros, zeros, values, 1.0))]

    limit = torch.finfo(kv_dtype).max
    expected = values[:, 0].clamp(-limit, limit).to(kv_dtype).float()
    for device_config in TRITON, PLAIN:
        device_config = replace(device_config, kv_cache_dtype=kv_dtype)
        kv = allocate(device_config, [KVCacheSpec(HeadShape(1, 1, 128))], 8, 1, scales={})
        runner = select_backend(device_config).make_runner(forward)
        assert torch.equal(runner([CacheAccess(kv, spans)], values)[0], expected)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize(
    ("case", "kv_dtype", "dtype"),
    [
        ("latent", E4M3, torch.float32),
        ("bias", E5M2, torch.float16),
        slow("bias in a window", E4M3, torch.float16),
        slow("wide latent", E5M2, torch.float32),
        pytest.param("bias", E4M3, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param("bias", torch.float16, torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_attention_over_a_narrower_cache(case, kv_dtype, dtype):
    own = pages(8, 0)
    batches = [[Span(0, 36, own)], [Span(0, 1, [30]), Span(36, 2, own)]]
    attended, expected = (
        attend_without_rope(
            replace(each, kv_cache_dtype=kv_dtype), *WITHOUT_ROPE[case], batches, dtype
        )
        for each in (replace(TRITON, dtype=dtype), PLAIN)
    )
    assert_within_rounding(attended, expected)


@pytest.mark.usefixtures("small_splits")
def test_a_split_tile_sees_the_rest_of_its_bidirectional_range():
    own = pages(10, 0)
    batches = [[Span(0, 30, own)], [Span(30, 12, own, bidirectional=[(31, 40)])]]
    cache = KVCacheSpec(HeadShape(3, 1, 14), is_bidirectional=True)
    assert_within_rounding(*(attend_without_rope(d, cache, 0, batches) for d in (TRITON, PLAIN)))


def test_a_layer_reads_anothers_fp8_with_that_layers_scales():
    case = HeadShape(6, 2, 14), [Span(0, 7, [3, 1])]
    attended, expected = (
        attend_to_shared_kv(replace(each, kv_cache_dtype=E4M3), *case) for each in (TRITON, PLAIN)
    )
    assert_within_rounding(attended, expected)
    exact = attend_to_shared_kv(PLAIN, *case)
    assert 0.001 < (expected - exact).norm() / exact.norm() < 0.1
