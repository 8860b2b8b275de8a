"""Qwen3-30B-A3B's logits, and the steps of half its layers."""

from gpu_checks.bench import Bench
from gpu_checks.comparison import NUM_LAYERS, Comparison
from gpu_checks.random_models import make_plan, qwen3_30b_a3b
from gpu_checks.workloads import Stepper, short_streams, short_workloads

_NUM_TIMED_LAYERS = 24  # all 48 would take 61 GB


def run(bench: Bench) -> None:
    sizes = bench.sizes
    # One graph runs both. Nine streams should take less time, as their padding reads no expert.
    padded = (short_streams(sizes, count) for count in (9, 16))
    workloads = short_workloads(sizes) | {f"decode {len(w.seqs)} streams": w for w in padded}
    with bench.attempt("logits"):
        config = qwen3_30b_a3b(bench, NUM_LAYERS)
        plan = make_plan(bench, config)
        Comparison(bench, plan, config, workloads).check("graphs", Stepper(bench, plan))
    bench.free_memory()
    plan = make_plan(bench, qwen3_30b_a3b(bench, _NUM_TIMED_LAYERS))
    Stepper(bench, plan).time(workloads, f"{_NUM_TIMED_LAYERS} layers, ")


PROCESSES = [run]
