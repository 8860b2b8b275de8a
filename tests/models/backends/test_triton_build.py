"""What can be known about the GPU path without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]
KERNELS = ["_attend", "_best_of_each_block", "_gate", "_merge", "_norm", "_rope_and_store"]
KERNELS += ["_group", "_grouped_matmul", "_quantized_matmul", "_soft_cap", "_store"]
KERNELS += ["_convolve", "_recur", "_norm_and_gate", "_shrink", "_expand"]


def run(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=environment, timeout=300)


def test_every_kernel_compiles_and_fits_the_smallest_gpus_shared_memory():
    shared_memory = json.loads(run("-m", "tests.kit.compile_kernels", "80", "90"))
    assert set(shared_memory) == {f"{name} sm_{gpu}" for name in KERNELS for gpu in (80, 90)}
    assert max(shared_memory.values()) <= 99 * 1024


@pytest.mark.slow
def test_the_gpu_check_holds_in_the_interpreter():
    assert b'"graphs"' in run("benchmarks/gpu_check.py", "--device", "cpu")
