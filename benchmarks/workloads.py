"""The race's workloads, for any OpenAI-compatible vision server with cold caches."""

import io
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

from client import Reply, Server, data_url
from PIL import Image, ImageOps
from prompts import PHOTOS, QUESTIONS

KNOWN = PHOTOS[3:11]
# The API's defaults, spelt out because llama.cpp has filters of its own by default.
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def square(photo: Path) -> str:
    """Servers tile other shapes differently, and would then have different work."""
    jpeg = io.BytesIO()
    ImageOps.fit(Image.open(photo).convert("RGB"), (512, 512)).save(jpeg, "JPEG", quality=92)
    return data_url(jpeg.getvalue())


class Workloads:
    """Each is a generator that yields between its requests, so that servers can take turns."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.figures: dict[str, float] = {}
        self.answers: list[str] = []  # the lone stream's greedy ones

    def one_stream(self) -> Iterator[None]:
        self.server.ask(QUESTIONS[0], square(PHOTOS[0]), max_tokens=32)  # to warm up
        greedy, sampled = [], []
        for n, photo in enumerate(map(square, KNOWN)):
            yield
            greedy.append(self.server.ask(QUESTIONS[n % 4], photo))
            sampled.append(self.server.ask(QUESTIONS[n % 4], photo, seed=n, **UNFILTERED))
        self.answers = [reply.text for reply in greedy]
        self.figures |= {
            "prompt_tokens": greedy[0].num_prompt_tokens,
            "one_stream_tok_s": _decoding_speed(greedy),
            "sampled_tok_s": _decoding_speed(sampled),
            "new_photo_s": median(reply.first_token_s for reply in greedy),
        }

    def the_rest(self) -> Iterator[None]:
        """It follows `one_stream`, whose photos it asks about again."""
        server, known, new = self.server, list(map(square, KNOWN)), list(map(square, PHOTOS[1:3]))
        for n, photo in enumerate(known):  # a server that has since dropped a prefix gets it back
            server.ask(QUESTIONS[n % 4], photo, max_tokens=1)
        yield
        with ThreadPoolExecutor(len(known)) as streams:
            started = time.perf_counter()
            crowd = list(streams.map(server.ask, (QUESTIONS[1:] + QUESTIONS[:1]) * 2, known))
            crowd_s = time.perf_counter() - started
        repeats = []
        for n, photo in enumerate(known[:3]):
            yield
            # Behind a new system prompt, so that there is no prefix to reuse.
            repeats.append(server.ask(QUESTIONS[0], photo, f"{n}: be precise.", max_tokens=1))
        yield
        self.figures |= {
            "eight_streams_tok_s": sum(reply.num_tokens for reply in crowd) / crowd_s,
            "known_photo_s": median(reply.first_token_s for reply in repeats),
            "longest_pause_s": _longest_pause(server, known[-1], new),
        }


def _decoding_speed(replies: list[Reply]) -> float:
    seconds = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
    return sum(reply.num_tokens - 1 for reply in replies) / seconds


def _longest_pause(server: Server, known: str, new: list[str]) -> float:
    """Of one who streams answers back to back while new photos arrive. Each first token counts."""
    server.ask(QUESTIONS[0], known, max_tokens=1)

    def intrude(photo: str) -> None:
        time.sleep(1)  # the reader is under way by then
        server.ask(QUESTIONS[0], photo, max_tokens=1)

    with ThreadPoolExecutor(len(new)) as threads:
        ticks = [time.perf_counter()]
        intruders = [threads.submit(intrude, photo) for photo in new]
        while not all(intruder.done() for intruder in intruders):
            ticks += server.ask(QUESTIONS[0], known).arrivals
        for intruder in intruders:
            intruder.result()
    return max(later - earlier for earlier, later in pairwise(ticks))
