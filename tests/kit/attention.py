"""One attention layer's cache, RoPE and head norms, for testing a backend's kernels."""

import torch

from eyrie.models.attention import QKV, AttentionInputs, CacheAccess, HeadNorms, Span
from eyrie.models.backends.select import select_backend
from eyrie.models.kv_cache import AttentionRange, HeadShape, KVCacheSpec
from eyrie.models.kv_layout import KVLayout
from eyrie.models.layers.attention import AttentionSpec
from eyrie.models.quantization.kv_scales import KVScales
from eyrie.models.rope import RopeSpec


def attention_spec(heads, attention_range=AttentionRange(), **options):  # noqa: B008 - a tuple
    half = heads[2] // 2
    rope = RopeSpec(tuple(0.7**n for n in range(half)), axes=tuple(n % 4 for n in range(half)))
    return AttentionSpec(HeadShape(*heads), rope, attention_range, **options)


def fp8_scales(device_config, cache):
    """For layer 0. They are unequal, so that a kernel cannot confuse them."""
    return {0: KVScales(0.03, 0.07)} if device_config.has_fp8_kv and not cache.latent_size else {}


def allocate(device_config, caches, num_pages, page_size, scales=None):
    """The one `PagedKV` of layers that have the same shape."""
    scales = fp8_scales(device_config, caches[0]) if scales is None else scales
    sizes = range(len(caches)), num_pages, page_size
    (kv,) = KVLayout.single(caches).allocate(*sizes, device_config, scales)
    return kv


def make_attention(device_config, spec, num_pages, page_size, norm_scales=None):
    """Returns a function of spans and their projected heads, and the pool, which is full of NaN."""
    backend = select_backend(device_config)
    kv = allocate(device_config, [spec.cache], num_pages, page_size)
    rope = backend.get_rope(spec.rope, spec.heads)
    norms = norm_scales and HeadNorms(*map(device_config.put, norm_scales), 0.1)

    def forward(metadata, heads):
        qkv = QKV(heads, spec.heads.num_heads, norms, rope(metadata[0].positions))
        return [metadata[0].attend(0, qkv)]

    run = backend.make_runner(forward)
    return lambda spans, heads: run([CacheAccess(kv, spans)], heads)[0], kv.pools[0].fill_(
        torch.nan
    )


def attend_to_shared_kv(device_config, heads, spans):
    """Layer 0 stores normed keys and values without attending. Layer 1 has only queries."""
    backend, spec = select_backend(device_config), attention_spec(heads)
    kv = allocate(device_config, [spec.cache, spec.cache._replace(source=0)], 160, 4)
    kv.pools[0].zero_()
    generator, count = torch.Generator().manual_seed(0), sum(span.length for span in spans)

    def noise(*shape):
        return device_config.put(torch.randn(shape, generator=generator))

    norms = HeadNorms(noise(heads.head_dim), noise(heads.head_dim), 0.1, noise(heads.head_dim))
    shapes = heads._replace(num_heads=0), heads._replace(num_kv_heads=0)
    ropes = [backend.get_rope(spec.rope, shape) for shape in shapes]

    def forward(metadata, keys_values, queries):
        (own,) = metadata
        own.rope_and_store(0, QKV(keys_values, 0, norms, ropes[0](own.positions)))
        return [own.attend(1, QKV(queries, heads.num_heads, norms, ropes[1](own.positions), 0.4))]

    inputs = (noise(count, shape.num_qkv_heads, heads.head_dim) for shape in shapes)
    return backend.make_runner(forward)([CacheAccess(kv, spans)], *inputs)[0]


def random_sequence(heads, extent):
    """The queries, keys, values and relative biases of 300 tokens."""
    shapes = [(heads.num_heads, heads.head_dim), *[heads[1:]] * 2, (heads.num_heads, extent or 1)]
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(300, *shape, generator=generator) for shape in shapes]


def attend_without_rope(device_config, cache, extent, batches, stored_as=torch.float32):
    """The output for each batch of spans in turn, in a pool of NaN that a wider layer shares."""
    backend, heads = select_backend(device_config), cache.heads
    wider = KVCacheSpec(HeadShape(1, 1, cache.size_per_token))
    layout = KVLayout((cache, wider), (0, 1), (cache.attention_range, AttentionRange()))
    kv, _ = layout.allocate(range(2), 200, 5, device_config, fp8_scales(device_config, cache))
    kv.pools[0].as_strided((1000 * kv.pools[0].stride(0),), (1,)).fill_(torch.nan)
    sequence = [part.to(stored_as) for part in random_sequence(heads, extent)]

    def forward(metadata, queries, keys, values, bias):
        values, bias = None if cache.latent_size else values, bias if extent else None
        inputs = AttentionInputs(queries, keys, values, 0.8 * heads.head_dim**-0.5, bias)
        return [metadata[0].store_and_attend(0, inputs)]

    def run(spans):
        inputs = (torch.cat([part[s.start : s.end] for s in spans]) for part in sequence)
        return runner([CacheAccess(kv, spans)], *map(device_config.put, inputs))[0]

    runner = backend.make_runner(forward)
    return torch.cat(list(map(run, batches)))


# Caches, and the extents of their relative biases.
WITHOUT_ROPE = {
    "latent": (KVCacheSpec(HeadShape(3, 1, 27), latent_size=21), 0),
    "wide latent": (KVCacheSpec(HeadShape(32, 1, 320), latent_size=256), 0),
    "bias": (KVCacheSpec(HeadShape(6, 2, 14)), 37),
    "bias in a window": (KVCacheSpec(HeadShape(2, 2, 32), AttentionRange(window=6)), 6),
}

_TWO_WAY = KVCacheSpec(HeadShape(6, 2, 14), is_bidirectional=True)
BIDIRECTIONAL = {
    "full": (_TWO_WAY, 0),
    "window": (_TWO_WAY._replace(attention_range=AttentionRange(window=6)), 0),
    "bias": (_TWO_WAY, 9),
    "causal layer": (_TWO_WAY._replace(is_bidirectional=False), 0),
}


def bidirectional_batches(long=150):
    """Ranges that touch, that are longer than a tile, and that begin or end before their span."""
    own, other = range(59, 19, -1), range(10)
    ranges = [(2, 5), (5, 9), (12, long - 4)]
    return [
        [Span(0, 7, other), Span(0, long, own, bidirectional=ranges)],
        [
            Span(long, 7, own, bidirectional=[*ranges, (long - 2, long + 4)]),
            Span(7, 9, other, window_lag=1, bidirectional=[(7, 16)]),
        ],
        [Span(long + 7, 2, own)],
    ]
