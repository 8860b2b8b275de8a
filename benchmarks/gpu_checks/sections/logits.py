"""The kernels and the CUDA graphs against transformers, at short and long contexts."""

from gpu_checks.bench import Bench
from gpu_checks.comparison import NUM_LAYERS, Comparison
from gpu_checks.random_models import make_plan, qwen3_8b, with_device
from gpu_checks.workloads import Stepper, long_workloads, short_workloads


def run(bench: Bench) -> None:
    config = qwen3_8b(bench, NUM_LAYERS)
    plan = make_plan(bench, config)
    workloads = short_workloads(bench.sizes) | long_workloads(bench.sizes)
    comparison = Comparison(bench, plan, config, workloads)
    with bench.attempt("kernels"):
        comparison.check("kernels", Stepper(bench, with_device(plan, cuda_graphs=False)))
    comparison.check("graphs", Stepper(bench, plan))


PROCESSES = [run]
