"""The GPU check on the CPU, with only the packages that it asks a bare machine to have."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_checks.runner import run_processes
from tests.kit.marks import slow

pytest.importorskip("triton")

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SECTIONS = {path.stem for path in (BENCHMARKS / "gpu_checks" / "sections").glob("[a-z]*.py")}
ON_A_BARE_MACHINE = """
import os, sys
absent = "av fastapi jsonschema_rs llguidance pypdfium2 ray setproctitle uvicorn ziglang"
sys.modules |= dict.fromkeys(absent.split())
{change}
import gpu_check
gpu_check.main()
"""
# Triton's interpreter takes minutes over the whole check.
WITHOUT_KERNELS = "import eyrie.models.device as device; device.find_spec = lambda name: None"
SPOIL_SAMPLING = """
os.environ["TRITON_INTERPRET"] = "1"
import eyrie.models.backends.triton.kernels.sampling as kernels
kernels.sample = lambda *arguments: []
"""


def check(*arguments, change=""):
    """Returns the exit status, what it printed, and the sections that passed."""
    script = ON_A_BARE_MACHINE.format(change=change)
    command = [sys.executable, "-c", script, "--device", "cpu", "--time-limit", "3000", *arguments]
    ended = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    passed = set(re.findall(r"^(\w+) passed \(", ended.stdout, re.MULTILINE)) - {"machine"}
    return ended.returncode, ended.stdout + ended.stderr, passed


@pytest.mark.parametrize(
    ("arguments", "passing"),
    [(["sampling", "pipeline"], {"pipeline"}), slow([], SECTIONS - {"sampling"})],
    ids=["two", "all"],
)
def test_sections_run_and_a_failure_ends_only_its_own(arguments, passing):
    status, output, passed = check(*arguments, change=SPOIL_SAMPLING + WITHOUT_KERNELS)
    assert passed == passing, output
    assert status == 1 and "FAIL  top_k draws" in output and "Failed: sampling" in output


@pytest.mark.slow
def test_every_section_passes_in_the_interpreter():
    status, output, passed = check()
    assert (status, passed) == (0, SECTIONS), output


def hang(peers):
    time.sleep(60)


def crash(peers):
    os.kill(os.getpid(), signal.SIGKILL)


def agree(peers):
    assert peers.gather(10 * peers.rank) == [0, 10]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("jobs", "limit_s", "failure"),
    [
        ([agree, agree], 30, None),
        ([hang, crash], 30, "FAILED by signal 9"),
        ([agree, hang], 0.2, "FAILED: it took over 0 s"),
        ([agree, agree], -1, "FAILED: no time was left for it"),
    ],
)
def test_a_section_ends_at_a_crash_or_at_its_limit(jobs, limit_s, failure):
    assert run_processes(jobs, limit_s) == failure
