"""The output file, which is also all that a run knows of earlier runs.

Results are appended a line at a time, so a kill can damage only the last line.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.cli.batch.requests import ID_PREFIX, BatchRequest, CustomId, InvalidRequest

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


@dataclass(frozen=True)
class Reply:
    status: int
    request_id: str | None
    body: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Result:
    """What is kept in memory of one line."""

    id: str
    custom_id: CustomId | None
    status: int | None  # None if the request was not sent
    model: str | None
    error: str | None

    @classmethod
    def of(cls, line: dict[str, Any]) -> Self:
        if not line["id"].startswith(ID_PREFIX):
            raise ValueError(line["id"])
        response = line["response"] or {"status_code": None, "body": {}}
        error = line["error"] and line["error"]["message"]
        model = response["body"].get("model")
        return cls(line["id"], line["custom_id"], response["status_code"], model, error)


class ResultFile:
    """Locked while it is open. The kernel drops the lock however the process ends."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise EyrieError(f"the output {path} must be a file, since a batch resumes from it")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._real_path = path, path.resolve()
        self._file = self._open_locked(self._real_path)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def read(self) -> list[Result]:
        return [result for _, result in self._read_lines()]

    def keep_only(self, ids: Container[str]) -> None:
        """Drop the other results, and a torn last line. A kill meanwhile loses nothing."""
        kept_size = sum(len(line) for line, result in self._read_lines() if result.id in ids)
        if kept_size == self._file.tell() and self._ends_with_newline():
            return
        draft_path = self._real_path.with_name(f".{self._real_path.name}.new")
        draft = self._open_locked(draft_path)
        draft.truncate(0)
        shutil.copymode(self._real_path, draft_path)
        for line, result in self._read_lines():
            if result.id in ids:
                draft.write(line.rstrip() + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        draft_path.replace(self._real_path)
        self._file.close()
        self._file = draft

    def add_reply(self, request: BatchRequest, reply: Reply) -> Result:
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        return self._append(request, response, None if reply.status == 200 else _error_of(reply))

    def add_invalid(self, request: InvalidRequest) -> Result:
        return self._append(request, None, {"code": request.code, "message": request.message})

    def _append(
        self,
        request: BatchRequest | InvalidRequest,
        response: dict[str, Any] | None,
        error: dict[str, str] | None,
    ) -> Result:
        line = {"id": request.id, "custom_id": request.custom_id}
        fields = {**line, "response": response, "error": error}
        self._file.write(json.dumps(fields).encode() + b"\n")
        self._file.flush()
        return Result.of(fields)

    def _read_lines(self) -> Iterator[tuple[bytes, Result]]:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            try:
                yield line, Result.of(json.loads(line))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if line.strip() and not _is_torn(line, number):
                    raise EyrieError(
                        f"line {number} of {self.path} is not a result of `eyrie run-batch`, "
                        "so the file is left as it is; give another -o"
                    ) from None

    def _ends_with_newline(self) -> bool:
        size = self._file.tell()
        return size == 0 or os.pread(self._file.fileno(), 1, size - 1) == b"\n"

    def _open_locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have replaced the file between the opening and the locking.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        except BlockingIOError:
            pass
        file.close()
        raise EyrieError(f"another run is writing {self.path}; wait for it, or give another -o")


def _is_torn(line: bytes, number: int) -> bool:
    """Whether this is the start of a result. After a power cut, zeros may stand for the rest."""
    start = line.rstrip(b"\0")[: len(_LINE_START)]
    return not line.endswith(b"\n") and _LINE_START.startswith(start) and bool(start or number > 1)


def _error_of(reply: Reply) -> dict[str, str]:
    error = reply.body.get("error")
    fields = error if isinstance(error, dict) else {}
    return {
        "code": str(fields.get("code") or fields.get("type") or reply.status),
        "message": str(fields.get("message") or f"the server answered {reply.status}"),
    }
