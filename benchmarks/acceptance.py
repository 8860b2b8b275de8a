"""Tokens a step through `eyrie serve`, by `/metrics`, for several kinds of prompt.

    python benchmarks/acceptance.py [flags for eyrie serve]

Every photo in benchmarks/photos is asked each of decode.py's questions. Nothing is timed.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from decode import PHOTOS, QUESTIONS, Eyrie, serving

CHATS = [  # none is like a template of the built-in chats
    "My sourdough keeps coming out flat. What might I be doing wrong?",
    "We land in Lisbon at six in the morning with two children. How should we spend the day?",
    "My landlord has not fixed the heating for a week. Draft a firm but polite message.",
    "Is it ever rational to buy a lottery ticket? Argue both sides.",
    "I get a KeyError when I loop over my dictionary in Python. Talk me through the usual causes.",
    "What would change on Earth if the Moon vanished tonight?",
    "A colleague takes credit for my work. I dislike conflict. Any thoughts?",
    "Make up a legend about why herons stand on one leg.",
    "A train leaves at 9:40 and takes 155 minutes. When does it arrive? Show your working.",
    "I am fifty and have never run. Get me to five kilometres.",
    "Why did so many languages borrow words from Arabic?",
    "Sell me a second-hand bicycle with a squeaky chain.",
]
NUM_STREAMS = 12  # few enough that no step lacks room for its drafts


def tokens_a_step(
    eyrie: Eyrie, prompts: list[tuple[Path | None, str]], temperature: float
) -> dict[str, float]:
    def count_tokens(seed: int) -> int:
        return eyrie.answer(*prompts[seed], temperature, seed).num_tokens - 1

    steps_before = eyrie.decode_steps()
    with ThreadPoolExecutor(NUM_STREAMS) as streams:
        tokens = sum(streams.map(count_tokens, range(len(prompts))))
    steps = eyrie.decode_steps() - steps_before
    return {"tokens": tokens, "tokens_a_step": round(tokens / steps, 2)}


def main() -> None:
    photos, chats = list(product(PHOTOS, QUESTIONS)), [(None, text) for text in CHATS]
    for edge, kinds in (512, {"one tile": photos, "text": chats}), (1024, {"five tiles": photos}):
        size = json.dumps({"size": {"longest_edge": edge}})
        with serving(["--mm-processor-kwargs", size, *sys.argv[1:]]) as eyrie:
            for (kind, prompts), temperature in product(kinds.items(), (0, 0.7)):
                figures = tokens_a_step(eyrie, prompts, temperature)
                print(json.dumps({"kind": kind, "temperature": temperature} | figures), flush=True)


if __name__ == "__main__":
    main()
