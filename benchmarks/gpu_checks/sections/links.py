"""Tensors between two processes on one GPU: by CUDA IPC, and through the host."""

import torch

from eyrie.actors.transport.cuda_ipc import BufferPool
from eyrie.actors.transport.packing import TensorSpec
from gpu_checks.bench import Bench
from gpu_checks.echo import check_transport


def run(bench: Bench) -> None:
    check_transport(bench, "cuda-ipc")
    check_transport(bench, "socket")
    if bench.rank == 0:
        _check_lost_receiver(bench)


def _check_lost_receiver(bench: Bench) -> None:
    ones = torch.ones(8, device=bench.device)
    pool, before = BufferPool(bench.folder, "unread", bench.device), torch.cuda.memory_allocated()
    pool.put([TensorSpec.of("ones", ones)], {"ones": ones})
    pool.close()
    num_kept = torch.cuda.memory_allocated() - before
    bench.require("cuda-ipc frees an unread buffer", num_kept == 0, f"{num_kept} bytes are kept")


PROCESSES = [run, run]
