"""Parses and prints sets of CPU cores. For example, `0-3,8|4-7` is two sets."""

import re
from itertools import combinations, pairwise

_MAX_CORES = 8192  # Linux's own limit


def parse_core_sets(written: object) -> list[frozenset[int]]:
    """`written` is such text, or a list whose items are numbers, lists of numbers or text."""
    parts = written if isinstance(written, list | tuple) else str(written).split("|")
    sets = [_parse_set(part) for part in parts]
    for first, second in combinations(sets, 2):
        if shared := first & second:
            raise ValueError(f"core {min(shared)} is given to two stages")
    return sets


def describe_cores(cores: frozenset[int]) -> str:
    firsts = sorted(core for core in cores if core - 1 not in cores)
    lasts = sorted(core for core in cores if core + 1 not in cores)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def divide_cores(cores: frozenset[int], count: int) -> list[frozenset[int]]:
    """Consecutive cores stay together, since they tend to share caches and memory."""
    edges = (len(cores) * number // count for number in range(count + 1))
    return [frozenset(sorted(cores)[start:stop]) for start, stop in pairwise(edges)]


def _parse_set(written: object) -> frozenset[int]:
    items = written if isinstance(written, list | tuple | frozenset) else str(written).split(",")
    cores: set[int] = set()
    for item in items or [""]:
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", str(item))
        run = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not run or run.stop > _MAX_CORES:
            raise ValueError(f"{item!r} is not a core such as 4, nor a range such as 4-7")
        cores.update(run)
    return frozenset(cores)
