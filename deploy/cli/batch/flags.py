"""The flags that `eyrie run-batch` has beside those of `eyrie serve`."""

import argparse
import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from eyrie.cluster.errors import EyrieError
from eyrie.cluster.settings import DEFAULT_URL


@dataclass(frozen=True)
class BatchFlags:
    input_file: Path
    output_file: Path
    prompt: str | None = None
    extra_body: dict[str, Any] | None = None
    url: str | None = None
    api_key: str | None = None
    max_concurrency: int = 128
    retry_timeout: float = 300
    retry_failed: bool = False

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        """What stays in `options` describes a server to start."""
        flags = cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})
        if flags.max_concurrency < 1:
            raise EyrieError(f"--max-concurrency is {flags.max_concurrency}, but must be 1 or more")
        if not flags.retry_timeout >= 0:
            raise EyrieError(f"--retry-timeout is {flags.retry_timeout:g}, but must be 0 or more")
        if options.keys() & {"host", "port"}:
            raise EyrieError(
                "a batch's own server chooses its address, so leave out --host and --port; "
                "--url names a running server"
            )
        if flags.url and options:
            names = ("MODEL" if name == "model" else f"--{name}" for name in options)
            raise EyrieError(
                f"--url names a running server, but {', '.join(names).replace('_', '-')} "
                "would start one; leave out one or the other"
            )
        return flags


def add_batch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the batch", "MODEL, or any flag of `eyrie serve`, starts a server for this batch alone."
    ).add_argument
    add(
        "-i",
        "--input-file",
        type=_local_path,
        required=True,
        metavar="PATH",
        help="requests in OpenAI's batch JSONL, or a folder of images, PDFs and clips",
    )
    add(
        "-o",
        "--output-file",
        type=_local_path,
        required=True,
        metavar="FILE",
        help="the results, as JSONL; the batch resumes from those that it holds",
    )
    add("--prompt", metavar="TEXT", help="what to ask about each file of a folder")
    add(
        "--extra-body",
        type=_json_object,
        metavar="JSON",
        help='fields to set in every request: {"max_tokens": 64}',
    )
    add("--url", help=f"a running server (default: {DEFAULT_URL})")
    add(
        "--max-concurrency",
        type=int,
        metavar="N",
        help=f"the most requests open at once (default: {BatchFlags.max_concurrency})",
    )
    add(
        "--retry-timeout",
        type=float,
        metavar="SECONDS",
        help=f"how long to wait for a server that went away (default: {BatchFlags.retry_timeout})",
    )
    add("--retry-failed", action="store_true", help="also run again what the server refused")


def _local_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("a URL is not read or written; give a local path")
    return Path(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f'{text!r} is not a JSON object like {{"max_tokens": 64}}')
    return value
