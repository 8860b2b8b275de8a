"""Eyrie against llama.cpp at 16 and at 8 bits, over HTTP. Run nothing else meanwhile.

    python benchmarks/race.py PATH/TO/llama-server [--model NAME] [--runs 3] [--chart FILE.svg]

It needs the `benchmarks` extra. In each run every contestant is started afresh. A lead compares
figures of one run, since a machine's speed drifts; the table has the medians over the runs. It
ends with large_model.py, unless it is given --no-large-model.
"""

import argparse
import json
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from client import Server
from large_model import race_large_model
from prompts import MODEL
from servers import PLAIN, run_eyrie, run_llama_cpp, take_turns
from workloads import Workloads

LONGEST_EDGE = 1024  # four tiles and an overview
EXACT, INT8, UNDRAFTED = "Eyrie", "Eyrie int8", "Eyrie without a drafter"
PEER_OF = {EXACT: "llama.cpp F16", INT8: "llama.cpp Q8_0"}
RACED = {
    "One stream, tokens per second": "one_stream_tok_s",
    "One stream at temperature 1": "sampled_tok_s",
    "Eight streams, tokens per second": "eight_streams_tok_s",
    "First token for a new photo, s": "new_photo_s",
    "First token for a photo seen before, s": "known_photo_s",
    "Longest pause while new photos arrive, s": "longest_pause_s",
}
FOOTPRINT = {
    "Memory afterwards, GB": "memory_gb",
    "Ready in, s": "ready_s",
    "Idle, cores": "idle_cores",
}

Run = dict[str, dict[str, float]]  # each contestant's figures


def leads(runs: list[Run], figure: str, ours: str, theirs: str) -> list[float]:
    ratios = [run[ours][figure] / run[theirs][figure] for run in runs]
    return ratios if figure.endswith("_tok_s") else [1 / ratio for ratio in ratios]


def race_pair(name: str, starts: dict[str, Callable[[], AbstractContextManager[Server]]]) -> Run:
    """One of Eyrie's precisions against its peer."""
    with ExitStack() as stack:
        pair = {
            each: Workloads(stack.enter_context(starts[each]())) for each in (PEER_OF[name], name)
        }
        everyone = dict(pair)
        with ExitStack() as briefly:
            if name == EXACT and UNDRAFTED in starts:
                everyone[UNDRAFTED] = Workloads(briefly.enter_context(starts[UNDRAFTED]()))
            take_turns({each.server: each.one_stream() for each in everyone.values()})
        take_turns({each.server: each.the_rest() for each in pair.values()})
        for each in pair.values():
            each.figures |= {"ready_s": each.server.ready_s, "memory_gb": each.server.memory_gb()}
            each.figures["idle_cores"] = each.server.idle_cores()
    run = {each: workloads.figures for each, workloads in everyone.items()}
    for each, figures in run.items():
        print(each, json.dumps({k: round(v, 3) for k, v in figures.items()}), file=sys.stderr)

    lengths = [figures["prompt_tokens"] for figures in run.values()]
    if max(lengths) > 1.01 * min(lengths):
        sys.exit(f"the contestants did different work: their prompts had {lengths} tokens")
    # Only beginnings are compared, since any difference in rounding can part two answers later on.
    answers = list(zip(*(each.answers for each in pair.values()), strict=True))
    if 2 * sum(theirs.split()[:3] == ours.split()[:3] for theirs, ours in answers) < len(answers):
        sys.exit(f"most answers of {' and '.join(pair)} begin differently: {answers}")
    return run


def race(llama_server: Path, model: str, num_runs: int, flags: list[str]) -> list[Run]:
    size = json.dumps({"size": {"longest_edge": LONGEST_EDGE}})
    flags = [model, "--pipeline-parallel-size", "2", "--mm-processor-kwargs", size, *flags]
    with TemporaryDirectory() as folder:
        # Apart, or this process would share torch's pages with Eyrie, and so lower Eyrie's PSS.
        with ProcessPoolExecutor(1) as apart:
            f16, q8 = apart.map(partial(_convert, model, Path(folder)), ("F16", "Q8_0"))
        starts = {
            PEER_OF[EXACT]: partial(run_llama_cpp, llama_server, *f16),
            EXACT: partial(run_eyrie, *flags),
            UNDRAFTED: partial(run_eyrie, *flags, *PLAIN),
            PEER_OF[INT8]: partial(run_llama_cpp, llama_server, *q8),
            INT8: partial(run_eyrie, *flags, "--quantization", "int8"),
        }
        if model != MODEL and "--drafter" not in flags:
            del starts[UNDRAFTED]
        return [race_pair(EXACT, starts) | race_pair(INT8, starts) for _ in range(num_runs)]


def _convert(model: str, folder: Path, kind: str) -> tuple[Path, Path]:
    from to_gguf import convert

    return convert(model, folder, LONGEST_EDGE, kind)


def print_table(runs: list[Run]) -> None:
    def usual(contestant: str, figure: str) -> str:
        return f"{median(run[contestant][figure] for run in runs):.3g}"

    def usual_lead(*race: str) -> str:
        return f"{median(leads(runs, *race)):.3g}x"

    print("|", *(f"| {peer} | {name} | Lead" for name, peer in PEER_OF.items()), "|")
    print("|---" * 7 + "|")
    for title, figure in (RACED | FOOTPRINT).items():
        cells = [title]
        for name, peer in PEER_OF.items():
            lead = usual_lead(figure, name, peer) if title in RACED else ""
            cells += usual(peer, figure), usual(name, figure), lead
        print(f"| {' | '.join(cells)} |")
    if UNDRAFTED in runs[0]:
        print("\n| One stream at 16 bits | Without a drafter | With it | Gain |\n|---|---|---|---|")
        for title, figure in ("Greedy", "one_stream_tok_s"), ("Temperature 1", "sampled_tok_s"):
            speeds = f"{usual(UNDRAFTED, figure)} | {usual(EXACT, figure)}"
            print(f"| {title} | {speeds} | {usual_lead(figure, EXACT, UNDRAFTED)} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("llama_server", type=Path, help="a release build for this very processor")
    parser.add_argument("--model", default=MODEL, help="a SmolVLM, by hub name")
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--chart", type=Path, help="where to draw the leads")
    parser.add_argument("--no-large-model", action="store_true")
    options, flags = parser.parse_known_args()
    if not options.llama_server.is_file():
        parser.error(f"there is no program {options.llama_server}")
    runs = race(options.llama_server.resolve(), options.model, options.runs, flags)
    print_table(runs)
    if options.chart:
        from chart import draw_leads

        bars = {
            f"{title.split(',')[0]}, {peer.split()[1]}": leads(runs, figure, name, peer)
            for title, figure in RACED.items()
            for name, peer in PEER_OF.items()
        }
        title = f"Eyrie's lead over llama.cpp, {options.model.split('/')[-1]}"
        draw_leads(bars, title, options.chart)
    if not options.no_large_model:
        race_large_model(options.llama_server.resolve(), options.runs)


if __name__ == "__main__":
    main()
