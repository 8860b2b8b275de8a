"""`eyrie status`: a running server's workers, queues, caches and speculation."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from eyrie.cluster.errors import EyrieError
from eyrie.cluster.settings import KEY_VARIABLE
from eyrie.deploy.cli.chat.connection import Connection
from eyrie.deploy.cli.chat.screen import Screen

Entry = dict[str, Any]  # a replica or a worker, as /cluster describes it


def run_status(url: str, api_key: str | None = None) -> int:
    """Returns the exit status, which is 0 if a replica is ready."""
    screen = Screen()
    try:
        server = Connection(url, api_key or os.environ.get(KEY_VARIABLE))
        with server.get("/cluster") as cluster:
            replicas = cluster["replicas"]
            num_ready = sum(replica["ready"] for replica in replicas)
            lines = [f"{server}: {num_ready} of {_count(len(replicas), 'replica')} ready"]
            lines += [line for replica in replicas for line in _describe(replica)]
    except EyrieError as error:
        screen.error(str(error))
        return 1
    screen.answer("\n".join(lines) + "\n")
    return 0 if num_ready else 1


def _describe(replica: Entry) -> Iterator[str]:
    state = "ready" if replica["ready"] else f"NOT READY, since {replica['unready_reason']}"
    yield from ("", f"Replica {replica['id']} of {replica['model']}: {state}", "")
    for row in _table(list(_facts(replica))):
        yield f"  {row}"
    yield ""
    headings = "Worker", "Host", "PID", "Device", "Layers", "Busy", "Restarts"
    for row in _table([headings, *map(_worker, replica["workers"])]):
        yield f"  {row}"


def _facts(replica: Entry) -> Iterator[tuple[str, str]]:
    has_encoder = any(worker["role"] == "encoder" for worker in replica["workers"])
    running = f"{replica['num_requests_running']} of {replica['max_num_seqs']} running"
    if num_blocked := replica["num_requests_awaiting_encoder"]:
        running += f" ({num_blocked} awaiting the encoder)"
    queued = f"{replica['num_requests_waiting']} queued"
    yield "Requests", f"{running}, {queued}, {replica['num_requests_in_admission']} in admission"
    usage = f"{replica['kv_cache_usage']:.0%} of {replica['kv_cache_tokens']:,} tokens in use"
    yield "KV cache", f"{usage}; {_count(replica['num_preemptions'], 'preemption')}"
    hits, lookups = replica["prefix_cache_hits"], replica["prefix_cache_queries"]
    yield "Prefix cache", _hit_rate(hits, lookups, "prompt token")
    if has_encoder:
        used, capacity = (replica[f"encoder_cache_{n}"] / 2**20 for n in ("bytes", "max_bytes"))
        hits = replica["encoder_cache_hits"]
        rate = _hit_rate(hits, hits + replica["encoder_cache_misses"], "image")
        yield "Encoder cache", f"{used:,.1f} of {capacity:,.0f} MiB; {rate}"
    yield "Speculation", _speculation(replica)


def _speculation(replica: Entry) -> str:
    if not any(worker["role"] == "drafter" for worker in replica["workers"]):
        return "off, with no drafter"
    if (recent := replica["speculation"]) is None:
        return "on; nothing decoded yet"
    tokens, drafts = recent["tokens_per_step"], recent["drafts_per_step"]
    text = f"{tokens:.2f} tokens per step, from {drafts:.1f} drafts"
    if speedup := recent["estimated_speedup"]:
        text += f"; about {speedup:.1f} times as fast as without"
    return text


def _worker(worker: Entry) -> tuple[str, ...]:
    layers, busy_s = worker["layers"], worker["busy_seconds"]
    return (
        worker["name"],
        worker["host"] or "-",
        str(worker["pid"]),
        worker["device"],
        f"{layers[0]}-{layers[1] - 1}" if layers else "-",
        "-" if busy_s is None else f"{busy_s:,.1f} s",
        str(worker["restarts"]),
    )


def _hit_rate(hits: int, lookups: int, noun: str) -> str:
    return (
        f"{hits / lookups:.0%} hits among {_count(lookups, noun)}" if lookups else "no lookups yet"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
