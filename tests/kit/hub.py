"""A model hub that serves folders, and notes what it is asked for.

python -m tests.kit.hub PORT NAME FOLDER
"""

import hashlib
import json
import re
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from safetensors.torch import load_file, save_file

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(tree|revision)/(.+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)")


class Asked(NamedTuple):
    method: str
    path: str
    is_ranged: bool


class Hub(dict):
    """Maps names to folders. `on_file(asked)` may wait, or return a status and an error code."""

    def __init__(self):
        self.commit, self.honours_ranges, self.on_file = "1" * 40, True, lambda asked: None
        self.asked, self.url = [], None
        self.refs, self.old_commits = {}, {}  # a name's commit, and a commit's folder

    @property
    def downloads(self):
        """The files of weights that were fetched whole, as often as they were."""
        whole = (a.path for a in self.asked if a.method == "GET" and not a.is_ranged)
        return sorted(Path(path).name for path in whole if path.endswith((".safetensors", ".bin")))

    @contextmanager
    def serving(self, port=0):
        with _Server(("127.0.0.1", port), _Handler) as server:
            server.hub, self.url = self, f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()

    def use_in_this_process(self, monkeypatch):
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


def use_cache(monkeypatch, folder):
    """From here on, this process is a node with that cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))


def files_in(cache):
    return {path.name for path in Path(cache).glob("*/snapshots/*/*.safetensors")}


def write_in_files(source, folder, file_of, extra=None):
    """A copy in which each tensor is in the file `file_of(name)`.safetensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors") | (extra or {})
    weight_map = {name: f"{file_of(name)}.safetensors" for name in tensors}
    for file in set(weight_map.values()):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def by_module(name):
    """A file for each of the decoder's layers, such as `3`, and one for each other part."""
    if "vision_model" in name or "connector" in name:
        return "vision"
    layer = re.search(r"layers\.(\d+)", name)
    return layer[1] if layer else name.split(".")[-2]


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.asked.append(asked := Asked(self.command, path, "Range" in self.headers))
        match = _API.match(path) or _FILE.fullmatch(path)
        if not match or match[1] not in hub:
            return self._refuse(404, "RepoNotFound")
        revision = (match[3] if match.re is _API else match[2]) or "main"
        commit = ({"main": hub.commit} | hub.refs).get(revision, revision)
        folder = hub[match[1]] if commit == hub.commit else hub.old_commits.get(commit)
        if match.re is _API:
            if folder is None:
                return self._refuse(404, "RevisionNotFound")
            content = _list(folder) if match[2] == "tree" else {"id": match[1], "sha": commit}
            return self._send(200, json.dumps(content).encode())
        if refusal := hub.on_file(asked):
            return self._refuse(*refusal)
        if match[2] != commit or folder is None or not (folder / match[3]).is_file():
            return self._refuse(404, "EntryNotFound")
        content = (folder / match[3]).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if not (asked.is_ranged and hub.honours_ranges):
            return self._send(200, content, headers)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        return self._send(206, content[int(first) : int(last) + 1 if last else None], headers)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _refuse(self, status, code):
        self._send(status, b"", {"X-Error-Code": code})

    def _send(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # the client has read enough
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")


def _list(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [
        {"type": "file", "path": str(f.relative_to(folder)), "size": f.stat().st_size, "oid": "0"}
        for f in files
    ]


if __name__ == "__main__":
    port, name, folder = sys.argv[1:]
    with Hub().serving(int(port)) as hub:
        hub[name] = Path(folder)
        print("ready", flush=True)
        threading.Event().wait()
