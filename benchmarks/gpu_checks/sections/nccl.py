"""Tensors between two processes by NCCL. On the CPU, Gloo stands in."""

from gpu_checks.bench import Bench
from gpu_checks.echo import check_transport


def run(bench: Bench) -> None:
    bench.take_own_gpu()
    check_transport(bench, bench.pick("nccl", "gloo"))


PROCESSES = [run, run]
