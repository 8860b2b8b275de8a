"""Learns the names, types and shapes of the tensors in files that have not been downloaded."""

import json
import uuid
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.hub import Header, HubFile, Snapshot, explaining_failure

_NUM_THREADS = 16
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header
_FIRST_READ_BYTES = 1 << 16  # enough for some 500 tensors


def fetch_headers(
    snapshot: Snapshot, filenames: Collection[str]
) -> dict[str, Header | CheckpointError]:
    """A failure is returned and not raised, since no worker may need that file.

    The headers are kept beside the model's other files, for the next start and for starts offline.
    """
    path = snapshot.cache_folder / "eyrie-headers" / f"{snapshot.commit}.json"
    known, saved = snapshot.headers, _load(path)
    known |= saved
    files = [HubFile(snapshot, name) for name in filenames if name not in known]
    with ThreadPoolExecutor(_NUM_THREADS) as pool:
        try:  # the first failure cancels the rest, which could each take as long to fail
            for file, header in zip(files, pool.map(_fetch_header, files), strict=True):
                known[file.filename] = header
        except CheckpointError as error:
            known |= {file.filename: error for file in files if file.filename not in known}
    headers = {name: header for name, header in known.items() if isinstance(header, dict)}
    if headers.keys() - saved.keys():
        _save(path, headers)
    return {name: known[name] for name in filenames}


def _fetch_header(file: HubFile) -> Header:
    start = _read_start(file, _FIRST_READ_BYTES)
    stop = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
    if len(start) < stop <= constants.SAFETENSORS_MAX_HEADER_LENGTH:
        start = _read_start(file, stop)
    try:
        header = json.loads(start[_LENGTH_BYTES:stop])
        header.pop("__metadata__", None)
        return {name: (each["dtype"], each["shape"]) for name, each in header.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CheckpointError(f"{file} is damaged: it has no safetensors header") from None


def _read_start(file: HubFile, num_bytes: int) -> bytes:
    """The response is streamed and cut off, since a mirror may ignore the range.

    From such a mirror, the client's own header parser would read a whole file into memory.
    """
    url = hf_hub_url(file.snapshot.name, file.filename, revision=file.snapshot.commit)
    headers = build_hf_headers() | {"Range": f"bytes=0-{num_bytes - 1}"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        explaining_failure(f"this node lacks {file}"),
        http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response,
    ):
        hf_raise_for_status(response)
        return next(response.iter_bytes(num_bytes), b"")


def _load(path: Path) -> dict[str, Header]:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _save(path: Path, headers: dict[str, Header]) -> None:
    """Other workers may be reading the file, and the cache may be read-only."""
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        unfinished.write_text(json.dumps(headers))
        unfinished.replace(path)
