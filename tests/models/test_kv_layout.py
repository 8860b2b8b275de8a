"""Which layers share a page table, and which share a pool."""

import pytest

from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import AttentionRange, ConvShape, HeadShape, KVCacheSpec
from eyrie.models.kv_layout import KVLayout

HEADS = HeadShape(4, 2, 8)
FULL, WINDOW = AttentionRange(), AttentionRange(window=128)
LAYER = KVCacheSpec(HEADS).size_per_token


def choose(ranges, cuts=(), drafter=None):
    edges = [0, *cuts, len(ranges)]
    caches = [KVCacheSpec(HEADS, each) for each in ranges]
    return KVLayout.choose(
        caches, list(map(range, edges, edges[1:])), drafter, LAYER * bool(drafter)
    )


@pytest.fixture(autouse=True)
def always_group_layers_by_attention_range():
    """These tests have the usual limit on overhead."""


def test_three_windows_to_one_full_layer_make_four_groups_in_a_quarter_of_the_pools():
    layout = choose([WINDOW, WINDOW, WINDOW, FULL] * 12, cuts=[24], drafter=FULL)
    assert layout.group_ranges == (WINDOW, WINDOW, WINDOW, FULL)
    assert (layout.drafter_group, layout.slot_size(range(24))) == (3, 6 * LAYER)
    caches = layout.allocate(range(24), 2, 4, DeviceConfig.on_cpu())
    pools = [{pool.data_ptr() for pool in kv.pools.values()} for kv in caches]
    assert [len(each) for each in pools] == [6] * 4 and len(set.union(*pools)) == 6


@pytest.mark.parametrize(
    ("drafter", "expected"),
    [
        (None, WINDOW),
        (AttentionRange(window=16), WINDOW),
        (AttentionRange(window=200),) * 2,
        (AttentionRange(block=200), FULL),
        (FULL, FULL),
    ],
)
def test_a_drafter_keeps_the_pages_that_it_attends_to(drafter, expected):
    assert choose([WINDOW] * 8, drafter=drafter).group_ranges == (expected,)


def test_layers_share_one_table_if_a_stage_cut_would_waste_half_of_each_page():
    ranges = [FULL] * 8 + [WINDOW] * 8
    assert choose(ranges).group_ranges == (FULL, WINDOW)
    assert choose(ranges, cuts=[8]).group_ranges == (FULL,)


def test_groups_of_unequal_layers_share_pools_and_repay_their_overhead():
    """Inkling's layers, on sixteen stages."""
    local = KVCacheSpec(HeadShape(64, 16, 128), AttentionRange(512), conv=ConvShape(16384, 4))
    full = KVCacheSpec(HeadShape(64, 8, 128), conv=ConvShape(14336, 4))
    edges = [round(66 * n / 16) for n in range(17)]
    stages = list(map(range, edges, edges[1:]))
    layout = KVLayout.choose(([local] * 5 + [full]) * 11, stages)
    assert len(layout.group_ranges) == 6
    assert {layout.slot_size(layers) for layers in stages} == {local.size_per_token}
