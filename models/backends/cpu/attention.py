"""A batch laid out for `attention.h`, which reads each context where it lies."""

from array import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.backends.cpu.abi import Batch, Cache, HeadNorms, address, library, tile_queries
from eyrie.models.backends.reference.rope import CosSin
from eyrie.models.kv_cache import PagedKV, Span
from eyrie.models.layers.decoder_layer import QKV, RMSNorm
from eyrie.models.positions import mrope_positions


def lay_out(spans: Sequence[Span], group: int, num_pages: int, page_size: int) -> Batch:
    """`group` is the number of query heads for each key head."""
    table, tiles, pages, num_tokens = array("i"), array("i"), array("i"), 0
    for number, span in enumerate(spans):
        if not 0 <= span.start < span.end <= len(span.pages) * page_size:
            raise ValueError(f"tokens {span.start} to {span.end} are outside their pages")
        table.extend((num_tokens, span.length, span.start, len(pages), span.window_lag))
        for first_query in range(0, span.length * group, tile_queries()):
            tiles.extend((number, first_query))
        pages.extend(span.pages)
        num_tokens += span.length
    if pages and not 0 <= min(pages) <= max(pages) < num_pages:
        raise ValueError(f"a page is outside the pool of {num_pages}")
    arrays = table, tiles, pages
    batch = Batch(*(a.buffer_info()[0] for a in arrays), len(spans), len(tiles) // 2, num_tokens)
    batch.arrays = arrays  # they must live as long as it does
    return batch


def describe_cache(kv: PagedKV, layer: int) -> Cache:
    spec, pool = kv.spec, kv.pools[layer]
    window, block = spec.layers[layer].attention_range
    shape = kv.page_size, spec.num_heads, spec.num_kv_heads, spec.head_dim
    return Cache(
        address(pool, *pool.shape), *shape, window or 0, block or 0, 1, spec.head_dim**-0.5
    )


def describe_norms(norms: tuple[RMSNorm, RMSNorm] | None, head_dim: int) -> HeadNorms:
    if not norms:
        return HeadNorms()
    return HeadNorms(*(address(norm.scale, head_dim) for norm in norms), norms[0].eps)


def describe_rotation(cos_sin: CosSin, *shape: int) -> abi.CosSin:
    return abi.CosSin(address(cos_sin[0], *shape), address(cos_sin[1], *shape))


class CpuAttentionMetadata:
    """A `AttentionMetadata`. It orders each page by head, so it cannot share a pool with another kind."""

    def __init__(self, kv: PagedKV, spans: Sequence[Span]) -> None:
        spec, self.kv = kv.spec, kv
        self.batch = lay_out(spans, spec.num_heads // spec.num_kv_heads, kv.num_pages, kv.page_size)
        self.shape = self.batch.num_tokens, spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim
        positions = [mrope_positions(span.start, span.end, span.grids) for span in spans]
        self.positions = kv.device_config.indices(np.concatenate(positions))

    def attend(self, layer: int, heads: QKV) -> Tensor:
        """The heads' rows are overwritten."""
        spec, rows = self.kv.spec, address(heads.rows, *self.shape)
        cache = describe_cache(self.kv, layer)
        norms = describe_norms(heads.norms, spec.head_dim)
        cos_sin = describe_rotation(heads.cos_sin, *self.shape)
        out = heads.rows.new_empty(self.batch.num_tokens, spec.num_heads * spec.head_dim)
        library().rope_and_attend(cache, self.batch, norms, cos_sin, rows, out.data_ptr())
        return out
