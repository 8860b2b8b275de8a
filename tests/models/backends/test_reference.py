"""The torch reference's attention against a plain mask."""

import pytest
import torch
import torch.nn.functional as F

from eyrie.models.device import DeviceConfig
from tests.kit.attention import (
    BIDIRECTIONAL,
    attend_without_rope,
    bidirectional_batches,
    random_sequence,
)
from tests.kit.oracle import assert_same


def attend_by_mask(cache, extent, span):
    queries, keys, values, bias = (
        each.transpose(0, 1) for each in random_sequence(cache.heads, extent)
    )
    own, query, key = slice(span.start, span.end), torch.arange(300)[:, None], torch.arange(300)
    is_visible = key <= query
    for start, stop in span.bidirectional if cache.is_bidirectional else ():
        is_visible[start:stop, start:stop] = True
    if window := cache.attention_range.window:
        is_visible &= key > (span.start - span.window_lag if span.window_lag else query) - window
    mask = torch.where(is_visible, 0.0, -torch.inf)
    for distance in range(extent):
        mask = mask + bias[..., distance, None] * (query - key == distance)
    scale = 0.8 * cache.heads.head_dim**-0.5
    attended = F.scaled_dot_product_attention(
        queries[:, own], keys, values, mask[..., own, :], scale=scale, enable_gqa=True
    )
    return attended.transpose(0, 1).flatten(1)


@pytest.mark.parametrize("case", BIDIRECTIONAL)
def test_a_token_sees_the_rest_of_its_range_and_nothing_behind_its_window(case):
    batches = bidirectional_batches()
    attended = attend_without_rope(DeviceConfig.on_cpu("float32"), *BIDIRECTIONAL[case], batches)
    expected = [attend_by_mask(*BIDIRECTIONAL[case], span) for spans in batches for span in spans]
    assert_same(attended, torch.cat(expected))
