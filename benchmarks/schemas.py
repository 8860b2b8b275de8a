"""How long the costliest JSON schemas take to compile or refuse, and to hold up other threads.

python benchmarks/schemas.py
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for the tests' schemas

from eyrie.actors import process
from tests.kit.schemas import compile_or_refuse, costly_requests


def measure(fields: dict[str, Any]) -> tuple[float, float]:
    """Seconds in all, and the longest for which this thread did not get to run."""
    with ThreadPoolExecutor(1) as pool:
        ticks = [time.perf_counter()]
        work = pool.submit(compile_or_refuse, fields)
        while not work.done():
            time.sleep(0.002)
            ticks.append(time.perf_counter())
        work.result()
    ticks.append(time.perf_counter())
    return ticks[-1] - ticks[0], max(later - earlier for earlier, later in pairwise(ticks))


def main() -> None:
    compile_or_refuse({"response_format": {"type": "json_object"}})  # to warm up
    requests = list(costly_requests())
    process.end_loading()  # as a replica does, or a full collection would be the longest wait
    totals, stalls = zip(*map(measure, requests), strict=True)
    print(f"Of {len(totals)} requests, the slowest took {max(totals):.2f} s")
    print(f"The longest wait of another thread was {max(stalls):.2f} s")


if __name__ == "__main__":
    main()
