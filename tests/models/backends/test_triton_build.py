"""What can be known about the GPU path without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit.marks import slow

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]
# By compute capability. An A100 has 163 KiB, but its code also runs on the A10, which has 99.
MAX_SHARED_KIB = {80: 99, 89: 99, 90: 227, 100: 227}
MAX_TENSOR_MEMORY_COLUMNS = 512


def run(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=environment, timeout=1200)


def compile_kernels(*arguments):
    return json.loads(run("-m", "tests.kit.compile_kernels", *arguments))


@pytest.mark.parametrize("targets", ["90", slow("--rare 80 89 90 100")])
def test_every_kernel_compiles_and_fits_its_targets_memory(targets):
    report = compile_kernels(*targets.split())
    for capability in map(int, filter(str.isdigit, targets.split())):
        own = [each for each in report["compiled"] if each["capability"] == capability]
        names = sorted({each["kernel"] for each in own})
        assert names == report["kernels"], "launch each in tests/kit/compile_kernels.py"
        for each in own:
            assert each["shared_bytes"] <= MAX_SHARED_KIB[capability] << 10, each
            assert each["tensor_memory_columns"] <= MAX_TENSOR_MEMORY_COLUMNS, each


@pytest.mark.slow
def test_decoding_loads_ahead_and_prefill_keeps_each_row_in_one_warp():
    compiled = compile_kernels("80", "90", "100")["compiled"]
    attention = [each for each in compiled if each["kernel"] == "paged_attention._attend"]
    decoding = [each for each in attention if each["constants"]["ROWS"] == "16"]
    assert decoding and all(each["num_buffers"] >= 2 for each in decoding)
    prefill = {each["capability"]: each for each in attention if each["constants"]["ROWS"] == "128"}
    assert set(prefill[80]["warp_layouts"]) == {"[8, 1]"} and prefill[90]["has_wgmma"]
