"""One attention layer's cache, RoPE and head norms, for testing a backend's kernels."""

import torch

from eyrie.models.attention import QKV, CacheAccess, HeadNorms
from eyrie.models.backends.select import select_backend
from eyrie.models.kv_cache import AttentionRange, HeadShape
from eyrie.models.kv_layout import KVLayout
from eyrie.models.layers.attention import AttentionSpec
from eyrie.models.rope import RopeSpec


def attention_spec(heads, attention_range=AttentionRange(), **options):  # noqa: B008 - a tuple
    half = heads[2] // 2
    rope = RopeSpec(tuple(0.7**n for n in range(half)), axes=tuple(n % 4 for n in range(half)))
    return AttentionSpec(HeadShape(*heads), rope, attention_range, **options)


def make_attention(device_config, spec, num_pages, page_size, norm_scales=None):
    """Returns a function of spans and their projected heads, and the pool, which is full of NaN."""
    backend = select_backend(device_config)
    (kv,) = KVLayout.single([spec.cache]).allocate(range(1), num_pages, page_size, device_config)
    rope = backend.get_rope(spec.rope, spec.heads)
    norms = norm_scales and HeadNorms(*map(device_config.put, norm_scales), 0.1)

    def forward(metadata, heads):
        qkv = QKV(heads, spec.heads.num_heads, norms, rope(metadata[0].positions))
        return [metadata[0].attend(0, qkv)]

    run = backend.make_runner(forward)
    return lambda spans, heads: run([CacheAccess(kv, spans)], heads)[0], kv.pools[0].fill_(
        torch.nan
    )
