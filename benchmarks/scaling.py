"""How Eyrie's costs grow with the job. Run nothing else meanwhile.

    python benchmarks/scaling.py [streams] [drafts] [stages] [prompts]

streams   throughput from 8 to 80 streams
drafts    speed with the bundled drafter and with a useless one, over the speed without any
stages    two stages, each pinned to a core, against one stage on one core
prompts   memory and scheduling time from 400 to 4,000 prompt tokens
"""

import json
import os
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from client import Server, data_url
from prompts import MAX_TOKENS, PHOTOS, QUESTIONS
from safetensors.torch import load_file, save_file
from servers import PLAIN, run_eyrie

from eyrie.cluster.messages import Batch, DraftOutput, SamplerOutput
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.scheduler.request import Request
from eyrie.cluster.scheduler.scheduler import Scheduler
from eyrie.models.drafters.plan import BUNDLED

URLS = [data_url(photo.read_bytes()) for photo in PHOTOS]
NUM_ROUNDS = 3


class Load(NamedTuple):
    num_clients: int
    is_streamed: bool = True

    def __str__(self) -> str:
        return f"{self.num_clients} {'streamed' if self.is_streamed else 'whole'}"


def throughput(server: Server, load: Load, turn: int, max_tokens: int = MAX_TOKENS) -> float:
    """Tokens per second over wall time, on known photos at one tile.

    Each question is new, and so has some prefill. Answers are sampled, or they would loop and be
    easy to copy. Half as many requests again arrive as the first ones end.
    """
    ask = server.ask if load.is_streamed else server.ask_whole

    def count_tokens(number: int) -> int:
        question = f"{turn}.{number}: {QUESTIONS[(number + number // len(URLS)) % 4]}"
        length = max_tokens // 2 + number * 37 % (max_tokens // 2)
        fields = {"max_tokens": length, "ignore_eos": True, "temperature": 0.7, "seed": number}
        return ask(question, URLS[number % len(URLS)], **fields).num_tokens

    with ThreadPoolExecutor(load.num_clients) as clients:
        started = time.perf_counter()
        num_tokens = sum(clients.map(count_tokens, range(max(load.num_clients * 3 // 2, 4))))
    return num_tokens / (time.perf_counter() - started)


def take_turns(flags: dict[str, list[str]], *loads: Load) -> dict[str, dict[str, float]]:
    """Each set-up's median throughput. All are up at once, so that drift treats them alike."""
    with ExitStack() as stack:
        servers = {name: stack.enter_context(run_eyrie(*own)) for name, own in flags.items()}
        for server in servers.values():
            throughput(server, Load(len(URLS)), -1, max_tokens=8)  # encodes every photo
        figures: dict[tuple[Load, str], list[float]] = {}
        for turn, load in enumerate(loads * NUM_ROUNDS):
            for name, server in servers.items():
                figures.setdefault((load, name), []).append(throughput(server, load, turn))
    return {name: {str(n): round(median(figures[n, name]), 1) for n in loads} for name in flags}


def streams() -> object:
    return take_turns({"tokens_per_second": ["--max-num-seqs", "80"]}, Load(8), Load(80))


def drafts() -> object:
    with TemporaryDirectory() as folder:
        shutil.copy(BUNDLED / "config.json", folder)
        tensors = load_file(BUNDLED / "model.safetensors")
        tensors["lm_head.weight"] = tensors["lm_head.weight"].roll(1, 0)  # it names wrong tokens
        save_file(tensors, Path(folder) / "model.safetensors")
        flags = {"none": [*PLAIN], "bundled": [], "useless": ["--drafter", folder]}
        return take_turns(flags, Load(1), Load(64))


def stages() -> object:
    """On a machine with two cores, Serve competes with two stages but not with one."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    layouts = {"one stage": f"{first}", "two stages": f"{first}|{second}"}
    common = *PLAIN, "--max-num-seqs", "128"
    flags = {name: ["--stage-cores", cores, *common] for name, cores in layouts.items()}
    return take_turns(flags, Load(128), Load(128, is_streamed=False))


def prompts() -> object:
    figures = {}
    with run_eyrie() as server:
        peak_growth_mb(server, 400)  # to warm up
        for length in 400, 4000:
            num_tokens, growth = peak_growth_mb(server, length)
            prefill, step = map(median, zip(*map(scheduling_seconds, [length] * 21), strict=True))
            figures[num_tokens] = {
                "memory_mb": round(growth),
                "scheduling_prefill_ms": round(1e3 * prefill, 2),
                "scheduling_a_step_ms": round(1e3 * step, 3),
            }
    return figures


def peak_growth_mb(server: Server, length: int) -> tuple[int, float]:
    """The tokens in a new prompt of about `length`, and the most memory that it adds, KV too."""
    processes = server.processes()

    def resident() -> int:
        return sum(process.memory_info().rss for process in processes)

    words = random.choices(["the", "cat", "sat", "on", "a", "red", "mat"], k=length - 10)
    before = peak = resident()
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(server.ask, " ".join(words), max_tokens=8)
        while not asked.done():
            time.sleep(0.02)
            peak = max(peak, resident())
    return asked.result().num_prompt_tokens, (peak - before) / 1e6


def scheduling_seconds(length: int) -> tuple[float, float]:
    """The scheduler's own time for a prompt, and for each later step. The workers take none."""
    scheduler = Scheduler(
        SchedulerConfig(1024, 16, 0, 64, 256, 3, adaptive_draft_length=True), has_drafter=True
    )
    request = Request("", random.sample(range(49_000), length), MAX_TOKENS)
    started, sampled_at = time.perf_counter(), []
    scheduler.add(request)
    while orders := scheduler.schedule():
        (batch,) = orders
        assert isinstance(batch, Batch)
        (row,) = batch.seqs
        scheduler.apply(SamplerOutput(batch.id, [[row.end] if row.sampling else []]))
        scheduler.apply(DraftOutput(batch.id, [[0] * row.num_proposals]))
        if row.sampling:
            sampled_at.append(time.perf_counter())
    return sampled_at[0] - started, (sampled_at[-1] - sampled_at[0]) / (len(sampled_at) - 1)


def main() -> None:
    parts = {part.__name__: part for part in (streams, drafts, stages, prompts)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        print(name, json.dumps(parts[name]()), flush=True)


if __name__ == "__main__":
    main()
