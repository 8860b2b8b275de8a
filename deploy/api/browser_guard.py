"""Keeps the pages of other sites from using a server that has no API key.

A page has two ways to try. It can send a POST that needs no CORS preflight, such as a form's. Or
it can point its own domain at 127.0.0.1 (DNS rebinding), which makes the server its own origin.
"""

from contextlib import suppress
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.http import drain_and_refuse

_RESERVED_DOMAINS = (".localhost", ".internal")  # as in host.docker.internal; nobody can own one
_FORWARDING_HEADERS = (
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
)


class BrowserGuard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            request = Request(scope, receive)
            try:
                self._check_host(request.headers)
                if request.method == "POST":
                    self._check_origin(request.headers)
            except RequestError as error:
                app = await drain_and_refuse(request, error)
        await app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        settings, host = self._settings, headers.get("host", "").lower()
        if not (settings.listens_on_loopback or settings.allowed_hosts):
            return  # the server was opened to the network, under names that we cannot know
        name, port = _split_host(host)
        if not _is_public_domain(name) or {name, "*"} & {*map(str.lower, settings.allowed_hosts)}:
            return
        # A page can forge a proxy's headers, but to reach us directly it has to name our port.
        if not port and settings.port != 80 and any(map(headers.get, _FORWARDING_HEADERS)):
            return
        raise RequestError(
            f"this server has no API key, so it does not answer for the host {name[:255]!r}; "
            "add that name to --allowed-hosts, or set --api-key",
            403,
            code="host_not_allowed",
        )

    def _check_origin(self, headers: Headers) -> None:
        if (origin := headers.get("origin")) is None:
            return  # browsers send an Origin with every POST
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type == "application/json":
            return  # a browser sends that to another origin only if its preflight was allowed
        is_own = origin.partition("://")[2] == headers.get("host")
        if not (is_own or {origin, "*"} & {*self._settings.allowed_origins}):
            raise RequestError(
                f"this server has no API key, so it does not answer pages of {origin[:255]!r}; "
                "add that origin to --allowed-origins",
                403,
                code="origin_not_allowed",
            )


def _split_host(host: str) -> tuple[str, str]:
    name, colon, port = host.rpartition(":")
    return (name, port) if colon and not host.endswith("]") else (host, "")


def _is_public_domain(name: str) -> bool:
    """Whether someone else could control what the name resolves to."""
    with suppress(ValueError):
        ip_address(name.strip("[]"))
        return False
    name = name.removesuffix(".")
    return "." in name and not name.endswith(_RESERVED_DOMAINS)
