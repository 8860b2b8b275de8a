"""Web sites on loopback, and a resolver that knows no other place."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from ipaddress import ip_address

from aiohttp.abc import AbstractResolver


def response(body=b"", status=200, **headers):
    """A header of `None` is left out."""
    headers = {"Content_Length": len(body), "Connection": "close"} | headers
    lines = [f"{n.replace('_', '-')}: {v}\r\n" for n, v in headers.items() if v is not None]
    return f"HTTP/1.1 {status} Status\r\n{''.join(lines)}\r\n".encode() + body


def redirect(place, status=302):
    return response(status=status, Location=place)


@dataclass
class Site:
    """A page is the bytes of a response, or a coroutine function of the reader and the writer."""

    host: str
    pages: dict
    port: int = 0
    num_connections: int = 0
    requests: list[str] = field(default_factory=list)

    def url(self, path="/", host=None):
        return f"http://{host or self.host}:{self.port}{path}"

    async def answer(self, reader, writer):
        self.num_connections += 1
        try:
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                self.requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
                page = self.pages.get(self.requests[-1].split()[1], response(status=404))
                if callable(page):
                    await page(reader, writer)
                else:
                    writer.write(page)
        finally:
            writer.close()


@asynccontextmanager
async def serving(pages, host="127.0.0.1", port=0):
    assert ip_address(host).is_loopback
    site = Site(host, pages)
    async with await asyncio.start_server(site.answer, host, port) as server:
        site.port = server.sockets[0].getsockname()[1]
        yield site


class FakeResolver(AbstractResolver):
    """Each answer is a list of addresses. The last is repeated, and an empty one is a failure."""

    def __init__(self, *answers):
        assert all(ip_address(address).is_loopback for answer in answers for address in answer)
        self._answers = list(answers) or [[]]

    async def resolve(self, host, port=0, family=socket.AF_INET):
        answer = self._answers.pop(0) if len(self._answers) > 1 else self._answers[0]
        if not answer:
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        same = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [same | {"host": address} for address in answer]

    async def close(self):
        pass
