"""`eyrie status`: a running server's workers, queues, caches and speculation."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from eyrie.cluster.errors import EyrieError
from eyrie.cluster.settings import KEY_VARIABLE
from eyrie.deploy.cli.chat.connection import Connection
from eyrie.deploy.cli.chat.screen import Screen

Entry = dict[str, Any]  # a replica or a worker, as /cluster describes it
_TREND_POINTS, _SHOWN_PROMOTIONS = 10, 5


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
    if (recent := replica["speculation"]) and recent["history"][1:]:
        yield "Over time", _trend(recent["history"])
    if learner := replica["learner"]:
        yield from _learning(learner)


def _speculation(replica: Entry) -> str:
    if (recent := replica["speculation"]) is None:
        return "off"
    has_drafter = any(worker["role"] == "drafter" for worker in replica["workers"])
    kind = "" if has_drafter else "prompt lookup only; "
    if not recent["history"]:
        return f"{kind or 'on; '}nothing decoded yet"
    tokens, drafts = recent["tokens_per_step"], recent["drafts_per_step"]
    text = f"{kind}{tokens:.2f} tokens per step, from {drafts:.1f} drafts"
    if speedup := recent["estimated_speedup"]:
        text += f"; about {speedup:.1f} times as fast as without"
    return text


def _trend(history: Sequence[Entry]) -> str:
    size = -(-len(history) // _TREND_POINTS)
    groups = (history[at : at + size] for at in range(0, len(history), size))
    lengths = (sum(p["num_tokens"] for p in g) / sum(p["num_steps"] for p in g) for g in groups)
    figures = " ".join(f"{length:.2f}" for length in lengths)
    return f"{figures} tokens per step, since {_clock(history[0]['start'])}"


def _learning(learner: Entry) -> Iterator[tuple[str, str]]:
    held = (
        f"{_count(learner['num_examples'], 'request')} ({learner['buffer_bytes'] / 2**20:,.0f} MiB)"
    )
    rejected = _count(learner["num_rejections"], "candidate")
    yield "Learning", f"drafter {learner['version']}; {held} in memory; {rejected} turned down"
    if learner["error"]:
        yield "", f"FAULT: {learner['error']}"
    for each in learner["promotions"][-_SHOWN_PROMOTIONS:]:
        gain = f"{each['served_length']:.2f} to {each['candidate_length']:.2f} tokens per step"
        basis = _count(each["num_requests"], "new request")
        yield "", f"{_clock(each['time'])} drafter {each['version']}: {gain}, on {basis}"


def _clock(seconds: float) -> str:
    return time.strftime("%H:%M", time.localtime(seconds))


def _worker(worker: Entry) -> tuple[str, ...]:
    layers, busy_s = worker["layers"], worker["busy_seconds"]
    shard = f", shard {worker['shard']} of {worker['num_shards']}" * (worker["num_shards"] > 1)
    return (
        worker["name"],
        worker["host"] or "-",
        str(worker["pid"]),
        worker["device"],
        f"{layers[0]}-{layers[1] - 1}{shard}" if layers else "-",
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
