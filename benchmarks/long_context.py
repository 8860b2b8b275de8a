"""Decoding and prefill in long contexts on the CPU, for each --kv-cache-dtype. Run nothing else.

    python benchmarks/long_context.py

It times SmolLM2-135M's layers and head in one process. The contexts are random numbers, which take
as long to read as a text's would. The types take turns, and each figure is a median.
"""

import time
from collections.abc import Iterator
from statistics import median

import torch
from prompts import TEXT_MODEL

from eyrie.actors.plan import PAGE_SIZE
from eyrie.models.attention import Span
from eyrie.models.backends.select import select_backend
from eyrie.models.decoder import DecoderSlice
from eyrie.models.device import DeviceConfig
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target

KV_CACHE_DTYPES = "auto", "float16", "bfloat16"
WORKLOADS = {  # streams, context, new tokens, steps in a turn
    "1 token after 500": (1, 500, 1, 20),
    "1 token after 8,000": (1, 8000, 1, 20),
    "4 tokens after 8,000": (1, 8000, 4, 10),
    "8 streams, 1 token after 2,000": (8, 2000, 1, 10),
    "128 tokens after 8,000": (1, 8000, 128, 1),
}
NUM_PAGES, NUM_TURNS = 1024, 5


def load(target: Target, kv_cache_dtype: str) -> DecoderSlice:
    backend = select_backend(DeviceConfig.on_cpu().with_kv_cache_dtype(kv_cache_dtype))
    layers = range(target.spec.num_layers)
    decoder = DecoderSlice(target.weights(backend), target.spec, layers, NUM_PAGES, PAGE_SIZE)
    first, *others = (pool for kv in decoder._caches for pool in kv.pools.values())
    first.normal_()
    for pool in others:
        pool.copy_(first)
    return decoder


def time_steps(
    decoder: DecoderSlice, streams: int, context: int, length: int, count: int
) -> Iterator[float]:
    tables = torch.arange(NUM_PAGES, dtype=torch.int32).view(streams, -1).numpy()
    spans = [Span(context, length, pages) for pages in tables]
    token_ids = torch.arange(100, 100 + streams * length)
    for _ in range(count):
        started = time.perf_counter()
        hidden, _ = decoder.forward(decoder.embedding(token_ids), [spans], (), {})
        decoder.head(hidden if length < PAGE_SIZE else hidden[-1:])
        yield time.perf_counter() - started


@torch.inference_mode()
def main() -> None:
    target = Target.read(Checkpoint.find(TEXT_MODEL))
    decoders = {name: load(target, name) for name in KV_CACHE_DTYPES}
    print(f"| A step, ms | {' | '.join(f'`{name}`' for name in decoders)} |\n|---|---|---|---|")
    for title, workload in WORKLOADS.items():
        seconds: dict[str, list[float]] = {name: [] for name in decoders}
        for _ in range(NUM_TURNS):
            for name, decoder in decoders.items():
                seconds[name] += time_steps(decoder, *workload)
        figures = " | ".join(f"{1e3 * median(each):.1f}" for each in seconds.values())
        print(f"| {title} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
