"""A command's HTTP connection to the server. Every failure is an `EyrieError`."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from eyrie.cluster.errors import EyrieError
from eyrie.cluster.settings import KEY_VARIABLE

Message = dict[str, Any]

_TIMEOUT_S = 10
_NOT_OPENAI = (ValueError, LookupError, TypeError, AttributeError)  # from JSON of another shape


@dataclass(frozen=True)
class Chunk:
    """One event of a stream. Only the last has the token counts."""

    text: str = ""
    reasoning: str = ""
    is_cut_short: bool = False
    num_tokens: int = 0
    num_accepted_drafts: int = 0


class Connection:
    def __init__(self, url: str, api_key: str | None) -> None:
        """`url` may lack its scheme, and its /v1."""
        try:
            self._url = urlsplit(url if "://" in url else f"http://{url}")
            self._kind = {"http": HTTPConnection, "https": HTTPSConnection}[self._url.scheme]
            if not self._kind(self._url.netloc).host or self._url.port == 0:
                raise ValueError(url)
        except (ValueError, KeyError, HTTPException):
            raise EyrieError(f"--url {url} is not a URL such as http://127.0.0.1:8000") from None
        self._root = self._url.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": b"application/json"}
        if key := (api_key or "").strip():
            if not key.isprintable():
                raise EyrieError("the API key has a line break or a control character in it")
            self._headers["Authorization"] = f"Bearer {key}".encode()

    def __str__(self) -> str:
        return f"{self._url.scheme}://{self._url.netloc}{self._root}"

    def find_model(self) -> str:
        return self.list_models()[0]

    def list_models(self) -> list[str]:
        """There is at least one."""
        with self.get("/v1/models") as models:
            first, *others = models["data"]
            return [str(model["id"]) for model in (first, *others)]

    @contextmanager
    def get(self, route: str) -> Iterator[Any]:
        """Use the JSON inside the context, so that a wrong shape becomes an `EyrieError`."""
        with self._request(route) as response:
            yield json.load(response)

    def ask(self, model: str, messages: Sequence[Message]) -> Generator[Chunk, None, None]:
        """Closing the generator disconnects, which aborts the request."""
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"model": model, "messages": messages} | streamed).encode()
        with self._request("/v1/chat/completions", body) as response:
            for line in response:
                field, _, data = line.partition(b":")
                if data.strip() == b"[DONE]":
                    return
                if field == b"data":
                    yield _read_chunk(json.loads(data))
        raise EyrieError(f"{self} hung up before the answer ended")

    @contextmanager
    def _request(self, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        with closing(self._kind(self._url.netloc, timeout=_TIMEOUT_S)) as http:
            try:
                http.connect()
            except (OSError, UnicodeError) as error:
                raise EyrieError(
                    f"no server answers at {self}: {_reason(error)}; "
                    "start `eyrie serve`, or give --url"
                ) from None
            if body:
                http.sock.settimeout(None)  # a request may wait long in the queue
            try:
                with suppress(ConnectionError):  # a refusal may come before the body has all gone
                    http.request("POST" if body else "GET", self._root + route, body, self._headers)
                with http.getresponse() as response:
                    if response.status != 200:
                        raise EyrieError(self._explain(response), response.status)
                    yield response
            except (OSError, HTTPException) as error:
                raise EyrieError(f"lost the connection to {self}: {_reason(error)}") from None
            except _NOT_OPENAI:
                raise EyrieError(f"{self} does not answer as Eyrie does; check --url") from None

    def _explain(self, response: HTTPResponse) -> str:
        if response.status == 401:
            fault = "refused the key" if "Authorization" in self._headers else "needs a key"
            return f"{self} {fault}; give --api-key, or set {KEY_VARIABLE}"
        with suppress(*_NOT_OPENAI):
            return str(json.load(response)["error"]["message"])
        return f"{self} answered {response.status} {response.reason}"


def _read_chunk(event: dict[str, Any]) -> Chunk:
    if error := event.get("error"):
        raise EyrieError(str(error["message"]))
    choice = (event["choices"] or [{}])[0]
    delta, usage = choice.get("delta") or {}, event.get("usage") or {}
    details = usage.get("completion_tokens_details") or {}
    return Chunk(
        str(delta.get("content") or ""),
        str(delta.get("reasoning_content") or ""),
        choice.get("finish_reason") == "length",
        int(usage.get("completion_tokens") or 0),
        int(details.get("accepted_prediction_tokens") or 0),
    )


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
