"""Qwen3-8B with `--kv-cache-dtype fp8`. The `speed` section times the same steps without it."""

from gpu_checks.bench import Bench
from gpu_checks.comparison import NUM_LAYERS, Comparison
from gpu_checks.random_models import make_plan, qwen3_8b
from gpu_checks.workloads import Stepper, long_workloads, short_workloads


def run(bench: Bench) -> None:
    workloads = short_workloads(bench.sizes) | long_workloads(bench.sizes)
    with bench.attempt("logits"):
        config = qwen3_8b(bench, NUM_LAYERS)
        plan = make_plan(bench, config, kv_cache_dtype="fp8")
        Comparison(bench, plan, config, workloads).check("graphs", Stepper(bench, plan))
    bench.free_memory()
    Stepper(bench, make_plan(bench, qwen3_8b(bench), kv_cache_dtype="fp8")).time(workloads)


PROCESSES = [run]
