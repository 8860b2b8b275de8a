"""What `eyrie serve` pays for a request past each limit, a huge photo, and a burst of photos.

python benchmarks/limits.py
"""

import asyncio
import base64
import io
import json
import struct
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request

import aiohttp
import pillow_heif
import psutil
from client import Server, data_url, fetch
from PIL import Image
from prompts import CHATS, PHOTOS
from servers import run_eyrie

PHONE_SIZE = 8160, 6144  # 50 megapixels
CHUNK_BYTES = 1 << 16
BURST_SIZE, BURST_PHOTO_BYTES = 1000, 3_750_000


def chat(*images: bytes, text: str = "Hi", **fields: object) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": data_url(data)}} for data in images]
    content = [*parts, {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def black_png(side: int) -> bytes:
    def chunk(content: bytes) -> bytes:
        length, check = (struct.pack(">I", n) for n in (len(content) - 4, zlib.crc32(content)))
        return length + content + check

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(bytes((1 + side // 8) * side))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, rows, b"IEND")))


def excesses() -> Iterator[tuple[str, dict[str, Any]]]:
    deep: dict[str, Any] = {}
    for _ in range(70):
        deep = {"items": deep}
    yield "A body of 100 MiB", chat(text="x" * (100 << 20))
    yield "Ten million JSON values", chat(metadata=[0] * 10_000_000)
    yield "A prompt of 10 MB", chat(text="Some words. " * 850_000)
    yield "A prompt of 60 MB", chat(text="Some words. " * 5_000_000)
    yield "A PNG of 1.6 gigapixels", chat(black_png(40_000))
    yield "65 images", chat(*[PHOTOS[0].read_bytes()] * 65)
    yield "A million choices", chat(n=1_000_000)
    yield "100,000 stop strings", chat(stop=["x"] * 100_000)
    yield "A schema 70 deep", chat(response_format={"type": "json_object", "schema": deep})


def post(server: Server, body: bytes | Iterator[bytes]) -> str:
    try:
        fetch(Request(f"{server.url}/v1/chat/completions", body), timeout=600).close()
    except HTTPError as error:
        return f"{error.code} {json.load(error)['error']['message'][:70]}"
    return "200"


def resident_mb(processes: list[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def watch(server: Server, body: dict[str, Any], is_chunked: bool = False) -> str:
    """Memory is the peak of all the server's processes, above where it began."""
    processes, content = server.processes(), json.dumps(body).encode()
    chunks = (content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES))
    sizes, started = [resident_mb(processes)], time.perf_counter()
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(post, server, chunks if is_chunked else content)
        while not outcome.done():
            time.sleep(0.01)
            sizes.append(resident_mb(processes))
    seconds, added_mb = time.perf_counter() - started, max(sizes) - sizes[0]
    return f"{seconds:5.2f} s {added_mb:5.0f} MB  {outcome.result()}"


def longest_pause(server: Server, intrude: Callable[[], object]) -> float:
    """Between two pieces of one answer, among those streamed while `intrude` runs."""
    pauses = []
    with ThreadPoolExecutor() as threads:
        intruder = threads.submit(lambda: (time.sleep(0.5), intrude()))
        while not intruder.done():
            arrivals = server.ask(CHATS[0], max_tokens=512, ignore_eos=True).arrivals
            pauses += [later - earlier for earlier, later in pairwise(arrivals)]
        intruder.result()
    return max(pauses)


def phone_photo(photo: int, kind: str) -> bytes:
    file, options = io.BytesIO(), {"enc_params": {"preset": "ultrafast"}} if kind == "HEIF" else {}
    Image.open(PHOTOS[photo]).convert("RGB").resize(PHONE_SIZE).save(file, kind, **options)
    return file.getvalue()


def burst_photo() -> bytes:
    """Of 12 megapixels. A decoder ignores the bytes after its end, which bring it to its size."""
    file = io.BytesIO()
    Image.open(PHOTOS[0]).convert("RGB").resize((4032, 3024)).save(file, "JPEG", quality=95)
    return file.getvalue().ljust(BURST_PHOTO_BYTES - 3, b"\0")


async def send_burst(server: Server) -> Counter[int]:
    """Each photo ends in its own number, so the caches know none. The bodies share the rest."""
    head, tail = (
        json.dumps(chat(burst_photo() + b"end")).encode().rsplit(base64.b64encode(b"end"), 1)
    )
    headers = {"Content-Length": str(len(head) + 4 + len(tail))}

    async def body(number: int) -> AsyncIterator[bytes]:
        for at in range(0, len(head), CHUNK_BYTES):
            yield head[at : at + CHUNK_BYTES]
        yield base64.b64encode(number.to_bytes(3)) + tail

    async def send(number: int) -> int:
        url = f"{server.url}/v1/chat/completions"
        async with session.post(url, data=body(number), headers=headers) as response:
            await response.read()
            return response.status

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        return Counter(await asyncio.gather(*map(send, range(BURST_SIZE))))


def watch_burst(server: Server) -> str:
    processes = server.processes()
    sizes, started = [resident_mb(processes)], time.perf_counter()
    with ThreadPoolExecutor() as threads:
        statuses = threads.submit(asyncio.run, send_burst(server))
        while not statuses.done():
            time.sleep(0.05)
            sizes.append(resident_mb(processes))
    seconds = time.perf_counter() - started
    time.sleep(5)
    added_mb, kept_mb = max(sizes) - sizes[0], resident_mb(processes) - sizes[0]
    counts = ", ".join(f"{n} x {status}" for status, n in sorted(statuses.result().items()))
    return f"{seconds:5.0f} s {added_mb:5.0f} MB  {counts}; {kept_mb:.0f} MB stay after 5 s"


def main() -> None:
    pillow_heif.register_heif_opener()
    with run_eyrie() as server:  # one of its own, whose memory nothing else has grown
        post(server, json.dumps(chat(PHOTOS[0].read_bytes())).encode())  # to warm up
        print(f"{f'{BURST_SIZE} photos at once':26}{watch_burst(server)}", flush=True)
    with run_eyrie() as server:
        post(server, json.dumps(chat(PHOTOS[0].read_bytes())).encode())  # to warm up
        # First, or it would fit into memory that the other large bodies have freed.
        chunked = watch(server, chat(text="x" * (100 << 20)), is_chunked=True)
        print(f"{'100 MiB, chunked':26}{chunked}", flush=True)
        for name, body in excesses():
            print(f"{name:26}{watch(server, body)}", flush=True)
        print(f"Longest pause alone: {longest_pause(server, lambda: None):.2f} s")
        for kind in "JPEG", "HEIF":
            print(f"{kind + ' of 50 megapixels':26}{watch(server, chat(phone_photo(0, kind)))}")
            content = json.dumps(chat(phone_photo(4, kind))).encode()
            pause = longest_pause(server, lambda content=content: post(server, content))
            print(f"Longest pause beside one: {pause:.2f} s", flush=True)


if __name__ == "__main__":
    main()
