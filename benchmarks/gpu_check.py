"""Checks and times the GPU path on random weights, without Ray or a network.

    python benchmarks/gpu_check.py [SECTION ...] [--device cpu]

It needs a GPU with 48 GB. Each result is printed at once, and a failure ends at most its own
section. With `--device cpu` it makes the same checks at toy size, in Triton's interpreter, and
times nothing. It exits with an error if anything failed. docs/gpu.md describes the sections.
"""

import argparse
import os
import sys
import time
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

from gpu_checks.runner import run_processes

# Each one's limit in seconds. Together they exceed the whole limit, so those that a server on one
# GPU needs come first, and NCCL, which is the likeliest to hang, comes late.
SECTIONS = {
    "logits": 120,
    "sampling": 40,
    "speed": 90,
    "links": 40,
    "pipeline": 120,
    "vision": 60,
    "experts": 80,
    "fp8_kv": 80,
    "quantized": 100,
    "nccl": 60,
    "shards": 90,
    "attention": 90,
    "sharing": 50,
}
TIME_LIMIT_S = 570


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=TIME_LIMIT_S,
        metavar="SECONDS",
        help="for the whole check (%(default)s); each section's limit changes in proportion",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.time_limit
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # Eyrie need not be installed
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a fork cannot use CUDA once it has begun
    if arguments.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported

    from gpu_checks.bench import describe_machine, run_on_bench

    def run(name: str, processes: list, limit_s: float) -> str | None:
        print(f"\n{name}", flush=True)
        jobs = [partial(run_on_bench, process, arguments.device) for process in processes]
        started = time.monotonic()
        failure = run_processes(jobs, min(limit_s, deadline - started))
        print(f"{name} {failure or 'passed'} ({time.monotonic() - started:.0f} s)", flush=True)
        return failure

    def run_section(name: str) -> str | None:
        try:  # here and not in the forks, so that torch and transformers are imported only once
            processes = import_module(f"gpu_checks.sections.{name}").PROCESSES
        except Exception:
            traceback.print_exc()
            return "FAILED"
        return run(name, processes, SECTIONS[name] * arguments.time_limit / TIME_LIMIT_S)

    if run("machine", [describe_machine], arguments.time_limit):
        sys.exit("Without a GPU that torch can use, try --device cpu")
    failed = [name for name in arguments.sections or SECTIONS if run_section(name)]
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}")
    print("\nAll passed")


if __name__ == "__main__":
    main()
