"""Many requests, hang-ups and killed workers against `eyrie serve` on a tiny random model.

    python benchmarks/soak.py [--requests 5000] [--kill-every 120]

Every reply must equal that of one undisturbed process without a drafter. At the end no page or pin
may be held, and memory must be level. It exits with an error if not.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from client import Server, fetch
from servers import run_eyrie

sys.path.append(str(Path(__file__).parents[1]))  # for the tests' tiny models

from tests.kit import tiny
from tests.kit.rig import chat, reply_to, running_engine

NUM_IMAGES, NUM_CLIENTS, HANG_UP_SHARE = 1000, 64, 0.1
HELD = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "encoder_cache_pins"]
# Both caches are far smaller than the load, so that pages and images are evicted all the time.
FLAGS = "--stage-layers 4,4 --kv-cache-memory-bytes 6000000 --encoder-cache-memory-bytes 200000"
MOST_GROWTH = 1.05  # from the second quarter of the run to the last

Body = dict[str, Any]


def make_bodies(count: int) -> list[Body]:
    chance = random.Random(0)
    images = [tiny.image(seed) for seed in range(NUM_IMAGES)]
    bodies = []
    for number, image in zip(range(count), cycle(images), strict=False):
        parts = [image, f"Question {number}", *chance.sample(images, chance.choice([0, 0, 1]))]
        options = {"temperature": chance.choice([0, 1]), "max_tokens": chance.randint(1, 96)}
        bodies.append(chat(*parts, seed=number, ignore_eos=True, **options))
    return bodies


async def answer_undisturbed(model: Path, bodies: list[Body]) -> list[str]:
    async with running_engine(model, num_pages=4096) as engine:
        groups = (bodies[at : at + NUM_CLIENTS] for at in range(0, len(bodies), NUM_CLIENTS))
        replies = [await asyncio.gather(*(reply_to(engine, b) for b in group)) for group in groups]
    return [reply.text for group in replies for reply in group]


async def ask(http: aiohttp.ClientSession, body: Body, expected: str, hangs_up: bool) -> str:
    """How it went, in a word."""
    text = ""
    async with http.post("/v1/chat/completions", json=body | {"stream": True}) as response:
        if hangs_up and body["seed"] % 2:  # while it is queued, encoding or prefilling
            response.close()
            return "hung up"
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                return "right" if text == expected else "wrong"
            if line.startswith(b'data: {"id"'):
                text += json.loads(line[6:])["choices"][0]["delta"]["content"]
                if hangs_up:
                    response.close()
                    return "hung up" if expected.startswith(text) else "wrong"
    return "lost"


class Soak:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.outcomes, self.kills = Counter[str](), list[str]()
        self.memory_mb: dict[str, list[float]] = defaultdict(list)

    async def run(self, cases: Iterator[tuple[Body, str]], kill_every_s: float) -> None:
        chores = [asyncio.create_task(self._kill(kill_every_s)), asyncio.create_task(self._weigh())]
        timeout = aiohttp.ClientTimeout(total=300)
        async with aiohttp.ClientSession(self._server.url, timeout=timeout) as http:
            await asyncio.gather(*(self._be_a_client(http, cases) for _ in range(NUM_CLIENTS)))
        for chore in chores:
            if chore.done():
                chore.result()
            chore.cancel()

    async def _be_a_client(
        self, http: aiohttp.ClientSession, cases: Iterator[tuple[Body, str]]
    ) -> None:
        for body, expected in cases:
            hangs_up = random.Random(body["seed"]).random() < HANG_UP_SHARE
            try:
                outcome = await ask(http, body, expected, hangs_up)
            except (aiohttp.ClientError, TimeoutError):
                outcome = "lost"
            self.outcomes[outcome] += 1

    async def _kill(self, every_s: float) -> None:
        for name in cycle(["stage-0", "encoder", "drafter", "stage-1"]):
            await asyncio.sleep(every_s)
            psutil.Process((await asyncio.to_thread(self._find_workers))[name]).kill()
            self.kills.append(name)

    async def _weigh(self) -> None:
        while True:
            with suppress(psutil.NoSuchProcess):
                for name, megabytes in (await asyncio.to_thread(self._take_weights)).items():
                    self.memory_mb[name].append(megabytes)
            await asyncio.sleep(3)

    def _find_workers(self) -> dict[str, int]:
        with fetch(f"{self._server.url}/cluster") as response:
            (replica,) = json.load(response)["replicas"]
        return {worker["name"]: worker["pid"] for worker in replica["workers"]}

    def _take_weights(self) -> dict[str, float]:
        """The total counts Ray's object store, which its processes have mapped."""
        was_ready = self._server.metric("ready")
        sizes = {
            process: process.memory_full_info().pss / 1e6 for process in self._server.processes()
        }
        named = {pid: name for name, pid in self._find_workers().items()}
        if not (was_ready and self._server.metric("ready")):
            return {}  # a worker is being replaced, and its memory would be missing
        weights = {"all": sum(sizes.values())}
        for process, size in sizes.items():
            for sign, name in ("ServeReplica", "coordinator"), ("ProxyActor", "proxy"):
                if sign in process.cmdline()[0]:
                    weights[name] = size
            if process.pid in named:
                weights[named[process.pid]] = size
        return weights


def by_quarter(samples: list[float]) -> list[int]:
    edges = [len(samples) * quarter // 4 for quarter in range(5)]
    return [round(statistics.median(samples[a : max(b, a + 1)])) for a, b in pairwise(edges)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--kill-every", type=float, default=120, metavar="SECONDS")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_idefics3(Path(folder, "model"))
        drafter = tiny.write_drafter(Path(folder, "drafter"))
        bodies = make_bodies(options.requests)
        expected = asyncio.run(answer_undisturbed(model, bodies))
        drafting = "--drafter", str(drafter), "--num-speculative-tokens", "2"
        with run_eyrie(str(model), *drafting, *FLAGS.split()) as server:
            soak, started = Soak(server), time.monotonic()
            asyncio.run(soak.run(zip(bodies, expected, strict=True), options.kill_every))
            seconds = time.monotonic() - started
            time.sleep(15)  # for the last hang-ups to arrive, and any recovery to end
            held = {name: server.metric(name) for name in HELD}
            counted = ["recoveries", "num_preemptions", "encoder_cache_misses"]
            counts = {name: server.metric(name) for name in counted}

    memory = {name: by_quarter(samples) for name, samples in soak.memory_mb.items()}
    figures = {"seconds": round(seconds), "replies": soak.outcomes, "killed": soak.kills}
    for name, value in (figures | counts | held | {"memory_mb_by_quarter": memory}).items():
        print(f"{name}: {json.dumps(value)}")
    failed = [f"{outcome} replies" for outcome in ("wrong", "lost") if soak.outcomes[outcome]]
    failed += [name for name, value in held.items() if value]
    failed += [f"memory ({name})" for name, mb in memory.items() if mb[3] > MOST_GROWTH * mb[1]]
    if not soak.kills:
        failed.append("no worker was killed; lower --kill-every")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
