"""What serving costs by itself: `eyrie serve` over HTTP, on a model too small to take any time.

python benchmarks/overhead.py
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from client import Server
from servers import run_eyrie

sys.path.append(str(Path(__file__).parents[1]))  # for the tests' tiny models

from tests.kit import tiny

NUM_TOKENS, LEAST_REQUESTS = 128, 64


def measure(server: Server, num_streams: int) -> str:
    questions = map(str, range(max(LEAST_REQUESTS, 4 * num_streams)))
    fields = {"max_tokens": NUM_TOKENS, "ignore_eos": True, "temperature": 1}
    started = time.perf_counter()
    with ThreadPoolExecutor(num_streams) as threads:
        replies = list(threads.map(lambda question: server.ask(question, **fields), questions))
    speed = sum(reply.num_tokens for reply in replies) / (time.perf_counter() - started)
    first_ms = 1000 * statistics.median(reply.first_token_s for reply in replies)
    return f"{num_streams:>3} streams: first token {first_ms:.0f} ms, {speed:.0f} tokens per second"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_llama(Path(folder), num_hidden_layers=1)
        with run_eyrie(str(model), "--max-num-seqs", "128") as server:
            measure(server, 32)  # to warm up
            for num_streams in 1, 32, 128:
                print(measure(server, num_streams))


if __name__ == "__main__":
    main()
