"""The race's five workloads, for any OpenAI-compatible vision server with cold caches."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

from client import Server, data_url
from PIL import Image, ImageOps
from prompts import PHOTOS, QUESTIONS


def square(photo: Path) -> str:
    """Servers tile other shapes differently, and would then have different work."""
    jpeg = io.BytesIO()
    ImageOps.fit(Image.open(photo).convert("RGB"), (512, 512)).save(jpeg, "JPEG", quality=92)
    return data_url(jpeg.getvalue())


def run_workloads(server: Server) -> tuple[dict[str, float], list[str]]:
    """The figures, and the lone stream's answers."""
    first, *rest = map(square, PHOTOS[:11])
    new, known = rest[:2], rest[2:]
    server.ask(QUESTIONS[0], first, max_tokens=32)  # to warm up
    solo = [server.ask(QUESTIONS[n % 4], photo) for n, photo in enumerate(known)]
    # Behind a new system prompt, so that there is no prefix to reuse.
    repeats = [
        server.ask(QUESTIONS[0], photo, f"{n}: be precise.", max_tokens=1)
        for n, photo in enumerate(known)
    ]
    for n, photo in enumerate(known):  # a server that has since dropped a prefix gets it back
        server.ask(QUESTIONS[n % 4], photo, max_tokens=1)
    with ThreadPoolExecutor(len(known)) as streams:
        started = time.perf_counter()
        crowd = list(streams.map(server.ask, (QUESTIONS[1:] + QUESTIONS[:1]) * 2, known))
        crowd_s = time.perf_counter() - started
    solo_s = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in solo)
    figures = {
        "prompt_tokens": solo[0].num_prompt_tokens,
        "one_stream_tok_s": sum(reply.num_tokens - 1 for reply in solo) / solo_s,
        "eight_streams_tok_s": sum(reply.num_tokens for reply in crowd) / crowd_s,
        "new_photo_s": median(reply.first_token_s for reply in solo),
        "known_photo_s": median(reply.first_token_s for reply in repeats),
        "longest_pause_s": _longest_pause(server, known[0], new),
    }
    return figures, [reply.text for reply in solo]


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
