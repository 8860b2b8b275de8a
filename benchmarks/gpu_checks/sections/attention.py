"""One layer's attention with the tilings in use, and with their likeliest rivals."""

from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from eyrie.models.attention import AttentionInputs, CacheAccess, Span
from eyrie.models.backends.select import select_backend
from eyrie.models.backends.triton import tiling
from eyrie.models.kv_cache import PagedKV
from gpu_checks.bench import Bench
from gpu_checks.comparison import relative_errors
from gpu_checks.random_models import make_plan, qwen3_8b
from gpu_checks.workloads import (
    Workload,
    long_workloads,
    pages_of,
    short_workloads,
    with_room_for_streams,
)

_RIVALS = {  # changes to the constants in `tiling`
    "DECODE": [
        {"programs_per_sm": 0},
        {"programs_per_sm": 2},
        {"programs_per_sm": 8},
        {"num_stages": 3},
        {"keys": 128, "num_stages": 3},
    ],
    "PREFILL": [
        {"programs_per_sm": 0},
        {"rows": 64, "num_warps": 4},
        {"keys": 128, "num_stages": 2},
    ],
}


def run(bench: Bench) -> None:
    plan = with_room_for_streams(make_plan(bench, qwen3_8b(bench, 1)), bench.sizes)
    pages = plan.scheduler_config.num_pages, bench.sizes.page
    (kv,) = plan.kv_layout.allocate(range(1), *pages, plan.device_config)
    kv.pools[0].normal_()
    tolerance = max(1e-4, 4 * torch.finfo(bench.dtype).eps)
    for name, workload in (short_workloads(bench.sizes) | long_workloads(bench.sizes)).items():
        kind, results = "PREFILL" if workload.is_prefill else "DECODE", []
        for changes in {}, *bench.pick(_RIVALS[kind], _RIVALS[kind][-1:]):
            label, own = f"{name} with {changes or 'the tiling in use'}", getattr(tiling, kind)
            with bench.attempt(label), patch.object(tiling, kind, own._replace(**changes)):
                results.append(_time_attention(bench, kv, workload, label))
        error = max(float(relative_errors(result, results[0]).max()) for result in results)
        bench.require(f"{name}, the tilings agree", error <= tolerance, f"error {error:.1e}")


def _time_attention(bench: Bench, kv: PagedKV, workload: Workload, name: str) -> Tensor:
    """Storing the new keys and values counts too. Returns the attended values."""
    spans = [Span(start, n, pages_of(stream, bench.sizes)) for stream, start, n in workload.seqs]
    (num_heads, num_kv_heads, head_dim), count = kv.heads, sum(span.length for span in spans)
    torch.manual_seed(0)
    heads = [
        torch.randn(count, each, head_dim, device=bench.device, dtype=bench.dtype)
        for each in (num_heads, num_kv_heads, num_kv_heads)
    ]

    def forward(metadata: list, *heads: Tensor) -> list[Tensor]:
        attend = partial(metadata[0].store_and_attend, 0, AttentionInputs(*heads, head_dim**-0.5))
        if bench.on_gpu:
            bench.time_kernels(name, attend)
        return [attend()]

    runner = select_backend(kv.device_config).make_runner(forward, can_capture=False)
    return runner([CacheAccess(kv, spans)], *heads)[0]


PROCESSES = [run]
