"""The mean acceptance length of `eyrie serve --learn-drafter` as it learns from its traffic.

    python benchmarks/learning.py [SCENARIO ...] [--minutes N] [--chart FILE]

Four greedy requests arrive together, and the server is then left idle for as long as they took.
No prompt comes twice, so the curve shows prompts that the drafter has never seen. The first and
last figures are on the same 24 other prompts, whose cache salt keeps them out of the training.
Every step has 3 drafts, and prompt lookup is on.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import traffic
from client import Server
from prompts import PHOTOS
from servers import run_eyrie

NUM_STREAMS, NUM_PROBES = 4, 24
ONE_TILE = "--mm-processor-kwargs", '{"size": {"longest_edge": 512}}'


class Scenario(NamedTuple):
    flags: tuple[str, ...]
    minutes: float
    prompts: Iterator[traffic.Prompt]
    probes: Iterator[traffic.Prompt] | None = None  # by default the first of the prompts


SCENARIOS = {
    "writing": Scenario(
        ("HuggingFaceTB/SmolLM2-135M-Instruct",), 15, traffic.product_descriptions()
    ),
    "images": Scenario(
        ("HuggingFaceTB/SmolVLM-500M-Instruct", *ONE_TILE),
        60,
        traffic.image_questions([photo for photo in PHOTOS if photo not in PHOTOS[::4]]),
        traffic.image_questions(PHOTOS[::4]),
    ),
    "chat": Scenario(("HuggingFaceTB/SmolVLM-256M-Instruct",), 15, traffic.gardening_chat()),
}


def ask_all(
    eyrie: Server, prompts: Sequence[traffic.Prompt], **fields: object
) -> tuple[int, float]:
    """The tokens after each answer's first, and the steps that they took."""
    steps_before = eyrie.metric("decode_steps")
    with ThreadPoolExecutor(NUM_STREAMS) as streams:
        replies = list(streams.map(lambda prompt: eyrie.ask_whole(*prompt, **fields), prompts))
    num_tokens = sum(reply.num_tokens - 1 for reply in replies)
    return num_tokens, eyrie.metric("decode_steps") - steps_before


def learn(eyrie: Server, scenario: Scenario, minutes: float) -> dict[str, object]:
    probes = list(islice(scenario.probes or scenario.prompts, NUM_PROBES))

    def probe() -> float:
        num_tokens, num_steps = ask_all(eyrie, probes, cache_salt="probe")
        return round(num_tokens / num_steps, 2)

    at_start, started = probe(), time.monotonic()
    by_minute: dict[int, list[tuple[int, float]]] = {}
    while (now := time.monotonic()) < started + 60 * minutes:
        burst = ask_all(eyrie, list(islice(scenario.prompts, NUM_STREAMS)))
        by_minute.setdefault(int(now - started) // 60, []).append(burst)
        time.sleep(time.monotonic() - now)
    totals = [[sum(each) for each in zip(*bursts, strict=True)] for bursts in by_minute.values()]
    return {
        "promotions": eyrie.metric("drafter_version"),
        "trained_tokens": eyrie.metric("learner_trained_tokens"),
        "served_tokens": sum(num_tokens for num_tokens, _ in totals),
        "at_start": at_start,
        "at_end": probe(),
        "by_minute": [round(num_tokens / num_steps, 2) for num_tokens, num_steps in totals],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--minutes", type=float, help="in place of each scenario's own")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options, curves = parser.parse_args(), {}
    for name in options.scenarios or SCENARIOS:
        scenario = SCENARIOS[name]
        with TemporaryDirectory() as folder:
            flags = "--learn-drafter", folder, "--num-speculative-tokens", "3"
            with run_eyrie(*scenario.flags, *flags) as eyrie:
                figures = learn(eyrie, scenario, options.minutes or scenario.minutes)
        print(json.dumps({"scenario": name} | figures), flush=True)
        curves[f"{name}: {scenario.flags[0].partition('/')[2]}"] = figures["by_minute"]
    if options.chart:
        from chart import draw_curves

        draw_curves(curves, options.chart)


if __name__ == "__main__":
    main()
