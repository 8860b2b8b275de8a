"""What speculation gains at its best, and what it and learning cost at their worst.

    python benchmarks/speculation.py [copy] [weak] [bursts] [full]

copy     One stream repeats a passage of 300 tokens, with prompt lookup and without.
weak     A drafter whose weights are shuffled, against none, while another program uses a core.
bursts   Eight streams, on a server that learns and on one that does not. They pause between turns,
         so the learner begins an update, which goes on while they run.
full     The same, but two more streams never let a server be idle.

The two servers take turns, and each figure is the median of their ratios.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Event

import torch
import traffic
from client import Server
from prompts import CHATS, MODEL, TEXT_MODEL
from safetensors.torch import load_file, save_file
from servers import PLAIN, run_eyrie, take_turns

from eyrie.models.drafters.plan import BUNDLED

PASSAGE = """The harbour at Varrow was built in 1874, after three winters in which the herring \
boats had to be dragged up the shingle by hand. Its northern wall is made of granite from a quarry \
two miles inland, and the blocks still carry the marks of the masons who cut them. For fifty years \
the town lived on fish. Then the shoals moved east, the curing sheds closed one by one, and most \
young people left for the shipyards. What saved the place was an accident. A retired schoolteacher \
began counting the seabirds on the cliffs, and her notebooks reached a professor who had been \
looking for just such a record. By 1960 there was a small observatory in the old customs house, \
with six bunks and a stove that smoked whenever the wind was westerly. Today it welcomes about \
four thousand visitors each summer. They arrive on the morning ferry, climb the steps behind the \
chapel, and spend the day lying in the grass with their binoculars. Few of them notice the iron \
rings in the quay, or ask why the lighthouse is painted yellow. The council has twice proposed a \
car park on the meadow, and twice the islanders have voted against it. They would rather mend the \
roof of the hall, where dances are held on the last Saturday of every month, and where a model of \
the first lifeboat hangs from the rafters on two lengths of tarred rope."""
Measure = Callable[[Server, int], dict[str, float]]


def compare(
    flags: Sequence[str],
    baseline: Sequence[str],
    measure: Measure,
    num_rounds: int,
    num_endless: int = 0,
) -> dict[str, float]:
    """Each figure of the first server, over the second's."""
    with run_eyrie(*flags) as ours, run_eyrie(*baseline) as theirs:
        figures: dict[Server, list[dict[str, float]]] = {ours: [], theirs: []}

        def rounds(server: Server) -> Iterator[None]:
            for number in range(num_rounds):
                figures[server].append(measure(server, number))
                yield

        with endless_streams([*figures] * num_endless):
            take_turns({server: rounds(server) for server in figures})
    pairs = list(zip(*figures.values(), strict=True))[num_rounds // 4 :]  # after warming up
    return {name: round(median(a[name] / b[name] for a, b in pairs), 2) for name in pairs[0][0]}


@contextmanager
def endless_streams(servers: Sequence[Server]) -> Iterator[None]:
    has_ended = Event()

    def ask_for_ever(server: Server, seed: int) -> None:
        while not has_ended.is_set():
            server.ask(CHATS[seed], max_tokens=200 + 37 * seed, ignore_eos=True)

    with ThreadPoolExecutor(len(servers) or 1) as threads:
        asking = [threads.submit(ask_for_ever, each, n // 2) for n, each in enumerate(servers)]
        try:
            yield
        finally:
            has_ended.set()
    for stream in asking:
        stream.result()


def repeat_passage(server: Server, number: int) -> dict[str, float]:
    question = f"Repeat this text word for word.\n\n{PASSAGE}"
    reply = server.ask(question, max_tokens=300, cache_salt=str(number))
    copied = SequenceMatcher(None, PASSAGE.split(), reply.text.split()).ratio()
    assert copied > 0.8, f"the model did not repeat the passage: {reply.text}"
    return {"tok_s": (reply.num_tokens - 1) / (reply.arrivals[-1] - reply.arrivals[0])}


def streams(count: int, num_requests: int) -> Measure:
    def measure(server: Server, number: int) -> dict[str, float]:
        first = number * num_requests
        prompts = islice(traffic.gardening_chat(), first, first + num_requests)
        with ThreadPoolExecutor(count) as threads:
            started = time.perf_counter()
            replies = list(threads.map(lambda prompt: server.ask(*prompt), prompts))
            seconds = time.perf_counter() - started
        return {
            "tok_s": sum(reply.num_tokens for reply in replies) / seconds,
            "first_token_s": median(reply.first_token_s for reply in replies),
        }

    return measure


def copy(folder: Path) -> dict[str, float]:
    return compare([TEXT_MODEL], [TEXT_MODEL, *PLAIN], repeat_passage, 6)


def weak(folder: Path) -> dict[str, float]:
    torch.manual_seed(0)
    shuffled = {
        name: t.flatten()[torch.randperm(t.numel())].view_as(t) if t.ndim == 2 else t
        for name, t in load_file(BUNDLED / "model.safetensors").items()
    }
    save_file(shuffled, folder / "model.safetensors")
    shutil.copy(BUNDLED / "config.json", folder)

    def measure(server: Server, number: int) -> dict[str, float]:
        one, eight = streams(1, 1)(server, number), streams(8, 8)(server, number)
        return {"one_stream_tok_s": one["tok_s"], "eight_streams_tok_s": eight["tok_s"]}

    flags = [MODEL, "--drafter", str(folder), "--no-prompt-lookup"]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other_work:
        try:
            return compare(flags, [MODEL, *PLAIN], measure, 8)
        finally:
            other_work.kill()


def bursts(folder: Path, num_endless: int = 0) -> dict[str, float]:
    flags = [MODEL, "--learn-drafter", str(folder)]
    return compare(flags, [MODEL], streams(8, 24), 8, num_endless)


def full(folder: Path) -> dict[str, float]:
    return bursts(folder, num_endless=2)


def main() -> None:
    for run in copy, weak, bursts, full:
        if run.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with TemporaryDirectory() as folder:
                print(json.dumps({run.__name__: run(Path(folder))}), flush=True)


if __name__ == "__main__":
    main()
