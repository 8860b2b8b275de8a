"""Tensors between two processes on one GPU: by CUDA IPC, and through the host."""

from gpu_checks.bench import Bench
from gpu_checks.echo import check_transport


def run(bench: Bench) -> None:
    check_transport(bench, "cuda-ipc")
    check_transport(bench, "socket")


PROCESSES = [run, run]
