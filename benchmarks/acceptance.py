"""The mean acceptance length through `eyrie serve`, by `/metrics`, for several kinds of prompt.

    python benchmarks/acceptance.py [flags for eyrie serve]

Every photo in benchmarks/photos is asked each question of prompts.py, with 3 drafts per step.
Nothing is timed.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from client import Server, data_url
from prompts import CHATS, PHOTOS, QUESTIONS
from servers import run_eyrie

NUM_STREAMS = 12  # few enough that no step lacks room for its drafts


def mean_acceptance_length(
    eyrie: Server, prompts: list[tuple[str, str | None]], temperature: float
) -> dict[str, float]:
    def count_tokens(seed: int) -> int:
        return eyrie.ask(*prompts[seed], temperature=temperature, seed=seed).num_tokens - 1

    steps_before = eyrie.metric("decode_steps")
    with ThreadPoolExecutor(NUM_STREAMS) as streams:
        tokens = sum(streams.map(count_tokens, range(len(prompts))))
    steps = eyrie.metric("decode_steps") - steps_before
    return {"tokens": tokens, "acceptance_length": round(tokens / steps, 2)}


def main() -> None:
    photos = [(text, data_url(photo.read_bytes())) for photo in PHOTOS for text in QUESTIONS]
    chats = [(text, None) for text in CHATS]
    for edge, kinds in (512, {"one tile": photos, "text": chats}), (1024, {"five tiles": photos}):
        size = json.dumps({"size": {"longest_edge": edge}})
        flags = "--mm-processor-kwargs", size, "--num-speculative-tokens", "3"
        with run_eyrie(*flags, *sys.argv[1:]) as eyrie:
            for (kind, prompts), temperature in product(kinds.items(), (0, 0.7, 1)):
                figures = mean_acceptance_length(eyrie, prompts, temperature)
                print(json.dumps({"kind": kind, "temperature": temperature} | figures), flush=True)


if __name__ == "__main__":
    main()
