"""Eyrie against llama.cpp on the same 16-bit weights, over HTTP. Run nothing else meanwhile.

    python benchmarks/race.py PATH/TO/llama-server [--model NAME] [--runs 3] [--chart FILE.svg]

It needs the `benchmarks` extra. In each run every contestant is started afresh. A lead compares
figures of one run, since a machine's speed drifts; the table has the medians over the runs.
"""

import argparse
import json
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from client import Server
from prompts import MODEL
from servers import run_eyrie, run_llama_cpp
from workloads import run_workloads

LONGEST_EDGE = 1024  # four tiles and an overview
PEER, EYRIE, UNDRAFTED = "llama.cpp", "Eyrie", "Eyrie without a drafter"

Run = dict[str, dict[str, float]]  # each contestant's figures


class Line(NamedTuple):
    title: str
    figure: str
    contestant: str = EYRIE

    def lead(self, run: Run) -> float:
        ratio = run[self.contestant][self.figure] / run[PEER][self.figure]
        return ratio if self.figure.endswith("_tok_s") else 1 / ratio


LINES = [
    Line("One stream, tokens per second", "one_stream_tok_s"),
    Line("The same without a drafter", "one_stream_tok_s", UNDRAFTED),
    Line("Eight streams, tokens per second", "eight_streams_tok_s"),
    Line("First token for a new photo, s", "new_photo_s"),
    Line("First token for a photo seen before, s", "known_photo_s"),
    Line("Longest pause while new photos arrive, s", "longest_pause_s"),
]
FOOTPRINT = {
    "Memory afterwards, GB": "memory_gb",
    "Ready in, s": "ready_s",
    "Idle, cores": "idle_cores",
}


def run_once(starts: dict[str, Callable[[], AbstractContextManager[Server]]]) -> Run:
    run, answers = {}, {}
    for name, start in starts.items():
        with start() as server:
            figures, answers[name] = run_workloads(server)
            figures |= {"ready_s": server.ready_s, "memory_gb": server.memory_gb()}
            run[name] = figures | {"idle_cores": server.idle_cores()}
        print(name, json.dumps({k: round(v, 3) for k, v in run[name].items()}), file=sys.stderr)

    lengths = [figures["prompt_tokens"] for figures in run.values()]
    if max(lengths) > 1.01 * min(lengths):
        sys.exit(f"the contestants did different work: their prompts had {lengths} tokens")
    # Only beginnings are compared, since any difference in rounding can part two answers later on.
    pairs = list(zip(answers[PEER], answers[EYRIE], strict=True))
    if 2 * sum(theirs.split()[:3] == ours.split()[:3] for theirs, ours in pairs) < len(pairs):
        sys.exit(f"most of the contestants' answers begin differently: {pairs}")
    return run


def race(llama_server: Path, model: str, num_runs: int, flags: list[str]) -> list[Run]:
    size = json.dumps({"size": {"longest_edge": LONGEST_EDGE}})
    flags = [model, "--pipeline-parallel-size", "2", "--mm-processor-kwargs", size, *flags]
    with TemporaryDirectory() as folder:
        # Apart, or this process would share torch's pages with Eyrie, and so lower Eyrie's PSS.
        with ProcessPoolExecutor(1) as apart:
            files = apart.submit(_convert, model, Path(folder)).result()
        starts = {
            PEER: partial(run_llama_cpp, llama_server, *files),
            EYRIE: partial(run_eyrie, *flags),
        }
        if model == MODEL or "--drafter" in flags:
            starts[UNDRAFTED] = partial(run_eyrie, *flags, "--drafter", "none")
        return [run_once(starts) for _ in range(num_runs)]


def _convert(model: str, folder: Path) -> tuple[Path, Path]:
    from to_gguf import convert

    return convert(model, folder, LONGEST_EDGE)


def print_table(lines: list[Line], runs: list[Run]) -> None:
    def usual(contestant: str, figure: str) -> str:
        return f"{median(run[contestant][figure] for run in runs):.3g}"

    print(f"| | {PEER} | {EYRIE} | Lead | Leads in the runs |\n|---|---|---|---|---|")
    for line in lines:
        leads = [line.lead(run) for run in runs]
        both = f"{usual(PEER, line.figure)} | {usual(line.contestant, line.figure)}"
        each = ", ".join(f"{lead:.3g}" for lead in leads)
        print(f"| {line.title} | {both} | {median(leads):.3g}x | {each} |")
    for title, figure in FOOTPRINT.items():
        print(f"| {title} | {usual(PEER, figure)} | {usual(EYRIE, figure)} | | |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("llama_server", type=Path, help="a release build for this very processor")
    parser.add_argument("--model", default=MODEL, help="a SmolVLM, by hub name")
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--chart", type=Path, help="where to draw the leads")
    options, flags = parser.parse_known_args()
    if not options.llama_server.is_file():
        parser.error(f"there is no program {options.llama_server}")
    runs = race(options.llama_server.resolve(), options.model, options.runs, flags)
    lines = [line for line in LINES if line.contestant in runs[0]]
    print_table(lines, runs)
    if options.chart:
        from chart import draw_leads

        leads = {line.title.split(",")[0]: [line.lead(run) for run in runs] for line in lines}
        draw_leads(
            leads, f"Eyrie's lead over llama.cpp, {options.model.split('/')[-1]}", options.chart
        )


if __name__ == "__main__":
    main()
