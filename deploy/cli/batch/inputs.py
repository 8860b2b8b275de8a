"""Reads a batch's input, one entry at a time: OpenAI's batch JSONL, or a folder of files."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.chat.conversation import MediaKind
from eyrie.deploy.cli.batch.flags import BatchFlags
from eyrie.deploy.cli.batch.requests import BatchRequest, CustomId, Entry, InvalidRequest
from eyrie.deploy.cli.chat.attachments import attach
from eyrie.models.media.decode import SUFFIXES
from eyrie.models.media.kinds import PDF_SUFFIX, VIDEO_SUFFIXES

_CHAT_ROUTE = "/v1/chat/completions"
_ROUTE = re.compile(r"(/[\w-]+)+", re.ASCII)
_KIND_OF_SUFFIX: dict[str, MediaKind] = {
    **dict.fromkeys(SUFFIXES, "image"),
    **dict.fromkeys(VIDEO_SUFFIXES, "video"),
    PDF_SUFFIX: "file",
}


def open_input(flags: BatchFlags) -> Iterable[Entry]:
    """The result may be iterated more than once."""
    path, extra_body = flags.input_file, flags.extra_body or {}
    if path.is_dir():
        if flags.prompt is None:
            raise EyrieError(f"{path} is a folder; give --prompt, to ask about each of its files")
        return _folder_entries(path, flags.prompt, extra_body)
    if not path.exists():
        raise EyrieError(f"the input {path} does not exist")
    if not path.is_file():
        raise EyrieError(f"the input {path} is read twice, so it must be a file or a folder")
    if flags.prompt is not None:
        raise EyrieError(f"--prompt is for a folder, but {path} is a file")
    lines = _RequestFile(path, extra_body)
    _check_has_request(path, lines)
    return lines


def _check_has_request(path: Path, entries: Iterable[Entry]) -> None:
    first_fault = None
    for entry in entries:
        if isinstance(request := entry.load(), BatchRequest):
            return
        first_fault = first_fault or request.message
    raise EyrieError(
        f"{path} holds no request ({first_fault or 'it is empty'}); each line must be like "
        f'{{"custom_id": "a", "method": "POST", "url": "{_CHAT_ROUTE}", "body": {{...}}}}'
    )


@dataclass(frozen=True)
class _RequestFile:
    path: Path
    extra_body: dict[str, Any]

    def __iter__(self) -> Iterator[Entry]:
        line_of: dict[CustomId, int] = {}
        for number, line in _read_lines(self.path):
            try:
                fields = _parse(line)
            except (ValueError, RecursionError) as error:
                yield _invalid(number, "invalid_json_line", str(error))
                continue
            # These results have no custom_id, so that a look-up by it finds only the first line's.
            if type(custom_id := fields.get("custom_id")) not in (str, int) or custom_id == "":
                yield _invalid(number, "missing_custom_id", "it needs a string as its custom_id")
            elif (first := line_of.setdefault(fields["custom_id"], number)) != number:
                reason = f"line {first} already has the custom_id {custom_id!r:.200}"
                yield _invalid(number, "duplicate_custom_id", reason)
            else:
                yield Entry(custom_id, partial(self._load, number, fields))

    def _load(self, number: int, fields: dict[str, Any]) -> BatchRequest | InvalidRequest:
        method, route, body = fields.get("method", "POST"), fields.get("url"), fields.get("body")
        if method not in ("POST", "post"):
            reason = f"its method is {method!r:.64}, but must be POST"
        elif not (isinstance(route, str) and _ROUTE.fullmatch(route)):
            reason = f"its url is {route!r:.200}, but must be a route such as {_CHAT_ROUTE}"
        elif not isinstance(body, dict):
            reason = "it needs an object as its body"
        else:
            return BatchRequest(fields["custom_id"], route, _encode(body | self.extra_body))
        return InvalidRequest(fields["custom_id"], "invalid_request", f"line {number}: {reason}")


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # PowerShell's `>` writes UTF-16
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with path.open(encoding=encoding, errors=errors) as file:
        for number, line in enumerate(file, 1):
            # Files that were joined have a byte order mark at the start of each.
            if text := line.removeprefix("\ufeff").strip():
                yield number, text


def _parse(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line.encode())
    except UnicodeError:
        raise ValueError("it is not UTF-8; save the file in that encoding") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg}, column {error.colno}") from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    return fields


def _invalid(number: int, code: str, reason: str) -> Entry:
    return Entry(None, partial(InvalidRequest, None, code, f"line {number}: {reason}"))


def _folder_entries(folder: Path, prompt: str, extra_body: dict[str, Any]) -> list[Entry]:
    def load(name: str) -> BatchRequest | InvalidRequest:
        try:
            path = folder.absolute() / name
            part = attach(_KIND_OF_SUFFIX[path.suffix.lower()], str(path))
        except EyrieError as error:
            return InvalidRequest(name, "unreadable_image", str(error))
        message = {"role": "user", "content": [part, {"type": "text", "text": prompt}]}
        return BatchRequest(name, _CHAT_ROUTE, _encode({"messages": [message]} | extra_body))

    if "messages" in extra_body:
        raise EyrieError("messages in --extra-body would replace each file; leave them out")
    names = sorted(
        path.relative_to(folder).as_posix()
        for path in folder.rglob("*")
        if path.suffix.lower() in _KIND_OF_SUFFIX and (path.is_file() or not path.exists())
    )
    # Hidden files are thumbnails, and the `._` companions that macOS writes.
    entries = [Entry(name, partial(load, name)) for name in names if "/." not in f"/{name}"]
    if not entries:
        suffixes = " ".join(sorted(_KIND_OF_SUFFIX))
        raise EyrieError(f"{folder} holds no image, PDF or clip: {suffixes}")
    return entries


def _encode(body: dict[str, Any]) -> bytes:
    """A result holds a whole reply, so none is streamed."""
    whole = {name: body[name] for name in body if name not in ("stream", "stream_options")}
    return json.dumps(whole).encode()
