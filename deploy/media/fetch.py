"""Fetches a request's URLs, within limits and only from the addresses that are allowed."""

import asyncio
import io
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from eyrie.cluster.settings import UrlPolicy
from eyrie.deploy.media.addresses import is_public
from eyrie.deploy.media.urls import is_http_url

_MAX_URL_LENGTH = 16_384
_REDIRECTS = (301, 302, 303, 307, 308)
_LEFT_AS_WRITTEN = "%!$&'()*+,/:;=?@[]"
_HEADERS = {
    "User-Agent": "Eyrie (image fetcher)",  # some sites turn away a library's own
    "Accept": "image/*, application/pdf, video/*, */*;q=0.5",
    "Accept-Encoding": "identity",
}


Reserve = Callable[[int], None]  # counts bytes that a request fetches, and may refuse them


@dataclass(frozen=True)
class FetchLimits:
    file_bytes: int = 256 << 20
    request_bytes: int = 256 << 20
    request_seconds: float = 60
    num_redirects: int = 5
    num_at_once: int = 8


class FetchError(Exception):
    """The message quotes nothing from the remote server, which may be private."""

    def __init__(self, url: str, cause: str) -> None:
        super().__init__(cause)
        self.url = url


class _NotPublicError(OSError):
    """This is an `OSError`, so that aiohttp still tries the host's other addresses."""


@dataclass(frozen=True)
class UrlFetcher:
    policy: UrlPolicy
    limits: FetchLimits = field(default_factory=FetchLimits)
    resolver: AbstractResolver | None = None

    async def fetch(
        self, urls: Iterable[str], reserve: Reserve = lambda num_bytes: None
    ) -> dict[str, bytes]:
        """The file at each URL. The first failure cancels the other downloads.

        `reserve` is called with the size of each chunk that arrives, and may refuse it by raising.
        """
        if not (distinct := list(dict.fromkeys(urls))):
            return {}
        if self.policy == "off":
            raise FetchError(distinct[0], "URLs are not fetched (--image-links is off)")
        try:
            async with self._open_session() as session, asyncio.TaskGroup() as group:
                downloads = _Downloads(session, self.limits, reserve)
                tasks = {url: group.create_task(downloads.get(url)) for url in distinct}
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return {url: task.result() for url, task in tasks.items()}

    def _open_session(self) -> aiohttp.ClientSession:
        """Each request has its own session, so callers share no connection or DNS result."""
        connector = aiohttp.TCPConnector(
            limit=self.limits.num_at_once,
            resolver=self.resolver,
            socket_factory=None if self.policy == "all" else _public_socket,
        )
        return aiohttp.ClientSession(
            connector=connector,
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            trust_env=False,  # a proxy would hide the address, and .netrc would send passwords
        )


def _public_socket(target: aiohttp.AddrInfoType) -> socket.socket:
    """Every connection starts here, so no spelling, redirect or second DNS answer gets past."""
    family, kind, protocol, _, (host, *_) = target
    if not is_public(str(host)):
        raise _NotPublicError
    return socket.socket(family, kind, protocol)


def _as_written(url: str) -> URL:
    """Keep the URL's escapes. aiohttp would rewrite some, such as %2F, which voids a signed URL."""
    parts = urlsplit(url)
    path, query = (
        quote(part, _LEFT_AS_WRITTEN, errors="surrogateescape")
        for part in (parts.path, parts.query)
    )
    site = URL(f"{parts.scheme}://{parts.netloc}")
    return URL(f"{site}{path}?{query}" if query else f"{site}{path}", encoded=True)


class _Downloads:
    """The downloads of one request, which share a deadline and a limit on bytes."""

    def __init__(
        self, session: aiohttp.ClientSession, limits: FetchLimits, reserve: Reserve
    ) -> None:
        self._session, self._limits, self._reserve = session, limits, reserve
        self._deadline = asyncio.get_running_loop().time() + limits.request_seconds
        self._num_bytes = 0

    async def get(self, url: str) -> bytes:
        if len(url) > _MAX_URL_LENGTH:
            raise FetchError(url, f"its URL is longer than {_MAX_URL_LENGTH:,} characters")
        try:
            async with asyncio.timeout_at(self._deadline):
                return await self._follow(url)
        except (
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            OSError,
            ValueError,
        ) as error:
            raise FetchError(url, self._explain(error)) from None

    async def _follow(self, url: str) -> bytes:
        location = url.strip()
        for _ in range(self._limits.num_redirects + 1):
            async with self._session.get(_as_written(location), allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await self._read(url, response)
            if not is_http_url(location := urljoin(location, response.headers["Location"])):
                raise FetchError(url, "its URL redirects to something that is not an http(s) URL")
        raise FetchError(url, f"its URL redirects more than {self._limits.num_redirects} times")

    async def _read(self, url: str, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise FetchError(url, f"its URL was answered with HTTP status {response.status}")
        self._check_size(url, response.content_length or 0)
        with io.BytesIO() as file:  # joining the chunks would hold the file twice
            async for chunk in response.content.iter_any():  # already decompressed
                self._num_bytes += len(chunk)
                self._check_size(url, file.tell() + len(chunk))
                self._reserve(file.write(chunk))
            return file.getvalue()

    def _check_size(self, url: str, size: int) -> None:
        if size > (limit := self._limits.file_bytes):
            raise FetchError(url, f"the file is larger than {limit / 2**20:g} MiB; make it smaller")
        if self._num_bytes > (limit := self._limits.request_bytes):
            raise FetchError(url, f"the request's URLs bring more than {limit / 2**20:g} MiB")

    def _explain(self, error: Exception) -> str:
        match error:
            case aiohttp.ClientConnectorError(os_error=_NotPublicError()):
                return "its URL leads to an address that is not public; --image-links all allows it"
            case TimeoutError():
                seconds = self._limits.request_seconds
                return f"it did not arrive in the {seconds:g} seconds that a request's URLs get"
            case aiohttp.ClientConnectorDNSError():
                return "its host was not found"
            case aiohttp.ClientSSLError():
                return "its host failed the TLS handshake, or its certificate is not trusted"
            case aiohttp.ClientConnectorError():
                return "its host could not be reached"
            case ValueError():
                return "its URL is not a valid URL"
            case _:
                return "its host broke off, or did not answer in HTTP"
