"""Links, to sites on loopback. Any other address is given only to the pure `is_public`."""

import asyncio
import functools
import socket
import tracemalloc
import zlib

import pytest

from eyrie.deploy.media import fetch as fetching
from eyrie.deploy.media.addresses import is_public
from eyrie.deploy.media.fetch import FetchError, FetchLimits, UrlFetcher
from tests.kit.sites import FakeResolver, redirect, response, serving

PUBLIC, PRIVATE = "127.0.0.2", "127.0.0.1"
FILE = response(b"image")
NOT_PUBLIC = "not public; --image-links all allows it"


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(asyncio.wait_for(test(*arguments, **named), 60))

    return run


@pytest.fixture
def one_public_address(monkeypatch):
    try:
        socket.create_server((PUBLIC, 0)).close()
    except OSError:
        pytest.skip("loopback has only one address")
    monkeypatch.setattr(fetching, "is_public", lambda host: host == PUBLIC)


async def fetch(*links, policy="all", answers=(), **limits):
    files = await UrlFetcher(policy, FetchLimits(**limits), FakeResolver(*answers)).fetch(links)
    return [files[link] for link in links]


async def refusal(*links, **options):
    with pytest.raises(FetchError) as caught:
        await fetch(*links, **options)
    return str(caught.value)


class Stall:
    """A page that sends its `start`, and then waits for the caller to hang up."""

    def __init__(self, start=b""):
        self.start, self.begun, self.ended = start, asyncio.Event(), asyncio.Event()

    async def __call__(self, reader, writer):
        writer.write(self.start)
        self.begun.set()
        try:
            await reader.read()
        finally:
            self.ended.set()


@pytest.mark.parametrize(
    "addresses",
    [
        "0.0.0.0 0.1.2.3 127.0.0.1 127.255.255.254 :: ::1",
        "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 fc00::1 fd00::1 fec0::1",
        "169.254.0.1 169.254.255.254 fe80::1 fe80::1%eth0",
        "192.0.0.1 192.0.2.1 198.18.0.1 224.0.0.1 255.255.255.255 ff02::1 2001:db8::1",
        "::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1",
        "localhost 127.1 2130706433 0x7f000001 0177.0.0.1 011.0.0.1",
    ],
    ids=["this machine", "private", "link-local", "reserved", "wrapped in IPv6", "odd spellings"],
)
def test_addresses_that_are_not_public(addresses):
    assert [address for address in addresses.split() if is_public(address)] == []


def test_their_neighbours_are_public():
    addresses = "11.0.0.0 100.128.0.0 172.15.255.255 172.32.0.0 2600::1 64:ff9b::11.0.0.0"
    assert all(map(is_public, addresses.split()))


@pytest.mark.parametrize("host", [PRIVATE, f"[::ffff:{PRIVATE}]", "a.test", f"a.test@{PRIVATE}"])
@on_a_loop
async def test_loopback_is_not_even_connected_to(host):
    async with serving({"/": FILE}) as site:
        link = site.url(host=host)
        assert NOT_PUBLIC in await refusal(link, policy="public", answers=[[PRIVATE]])
        assert site.num_connections == 0


@pytest.mark.parametrize("host", ["127.1", "2130706433", "0x7f000001"])
@on_a_loop
async def test_an_odd_spelling_of_loopback_gets_no_further(host):
    async with serving({"/": FILE}) as site:
        await refusal(site.url(host=host), policy="public", answers=[[PRIVATE]])
        assert site.num_connections == 0


@on_a_loop
async def test_the_policy_may_allow_every_address_or_none():
    async with serving({"/": FILE}) as site:
        assert "--image-links is off" in await refusal(site.url(), policy="off")
        assert site.num_connections == 0
        assert await fetch(policy="off") == []
        assert await fetch(site.url(), policy="all") == [b"image"]


@pytest.mark.usefixtures("one_public_address")
@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("host", [PRIVATE, "inside.test"])
def test_the_address_is_checked_after_each_redirect(host, loop):
    async def run():
        async with serving({"/": FILE}) as inside, serving({}, PUBLIC) as outside:
            outside.pages = {"/": redirect("/next"), "/next": redirect(inside.url(host=host))}
            assert NOT_PUBLIC in await refusal(outside.url(), policy="public", answers=[[PRIVATE]])
            assert (len(outside.requests), inside.num_connections) == (2, 0)

    with asyncio.Runner(loop_factory=pytest.importorskip(loop).new_event_loop) as runner:
        runner.run(run())


@pytest.mark.usefixtures("one_public_address")
@pytest.mark.parametrize(
    "answers", [[[PUBLIC], [PRIVATE]], [[PRIVATE, PUBLIC]]], ids=["it changes", "it has both"]
)
@on_a_loop
async def test_a_name_is_connected_to_at_its_public_address_only(answers):
    async with (
        serving({"/": response(b"secret")}) as inside,
        serving({"/": FILE}, PUBLIC, inside.port) as outside,
    ):
        link = outside.url(host="a.test")
        assert await fetch(link, policy="public", answers=answers) == [b"image"]
        assert inside.num_connections == 0


@on_a_loop
async def test_no_proxy_password_or_cookie_is_used(monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("default login me password made-up")
    pages = {"/": response(status=302, Location="/next", Set_Cookie="a=b"), "/next": FILE}
    async with serving(pages) as site, serving({}) as proxy:
        for name, value in {"http_proxy": proxy.url(), "no_proxy": "", "NETRC": netrc}.items():
            monkeypatch.setenv(name, str(value))
        assert await fetch(site.url(host="a.test"), answers=[[PRIVATE]]) == [b"image"]
        assert proxy.num_connections == 0
        assert not {"Cookie:", "Authorization:"} & set("".join(site.requests).split())


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/a%2Fb%3a%7E?sig=c%2Fd%3D%3B+e&f", "/a%2Fb%3a%7E?sig=c%2Fd%3D%3B+e&f"),
        ("/my café.jpg?a b#top", "/my%20caf%C3%A9.jpg?a%20b"),
        ("?a", "/?a"),
    ],
    ids=["signed", "typed", "no path"],
)
@on_a_loop
async def test_a_link_is_sent_as_written_but_for_what_must_be_escaped(written, sent):
    async with serving({sent: FILE}) as site:
        site.pages["/moved"] = redirect(link := site.url(written))
        links = link, f" HTTP{link[4:]}\n", site.url("/moved")
        assert await fetch(*links) == [b"image"] * 3


@on_a_loop
async def test_five_redirects_are_followed_and_no_more():
    statuses = enumerate([301, 302, 303, 307, 308, 302], 1)
    async with serving({"/0": FILE} | {f"/{n}": redirect(n - 1, s) for n, s in statuses}) as site:
        assert await fetch(site.url("/5")) == [b"image"]
        assert "redirects more than 5 times" in await refusal(site.url("/6"))


@on_a_loop
async def test_a_redirect_cannot_leave_http(tmp_path):
    (path := tmp_path / "photo").write_bytes(b"secret")
    async with serving({}) as site:
        for place in path.as_uri(), "data:,secret", site.url().replace("http", "ws"):
            site.pages["/"] = redirect(place)
            assert "not an http(s) URL" in await refusal(site.url())


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        *(
            (response(b"secret", status), f"HTTP status {status}")
            for status in (206, 302, 403, 500)
        ),
        (b"", "broke off"),
        (b"secret\r\n\r\n", "did not answer in HTTP"),
        (response(b"secret", Content_Length=100), "broke off"),
        (response(b"secret", Content_Encoding="gzip"), "broke off"),
        (redirect("http://[secret"), "not a valid URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@on_a_loop
async def test_a_bad_answer_is_explained_without_being_quoted(page, cause):
    async with serving({"/": page}) as site:
        message = await refusal(site.url())
    assert cause in message and "secret" not in message


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        ("http://", "not a valid URL"),
        ("http://a.test:99999/", "not a valid URL"),
        ("http://[::1/", "not a valid URL"),
        ("http://a.test/\ud800", "not a valid URL"),
        ("http://a.test/", "host was not found"),
        ("http://a.test/" + "a" * 16_384, "longer than 16,384 characters"),
    ],
    ids=lambda value: ascii(value[:24]),
)
@on_a_loop
async def test_a_bad_link_is_explained(link, cause):
    assert cause in await refusal(link)


@on_a_loop
async def test_a_host_that_does_not_listen_or_does_not_speak_tls_is_explained():
    with socket.socket() as deaf:
        deaf.bind((PRIVATE, 0))
        port = deaf.getsockname()[1]
        assert "could not be reached" in await refusal(f"http://{PRIVATE}:{port}/")

    async def answer_plainly(reader, writer):
        await reader.read(1 << 16)
        writer.write(FILE)
        writer.close()

    async with await asyncio.start_server(answer_plainly, PRIVATE, 0) as server:
        assert "TLS" in await refusal(f"https://{PRIVATE}:{server.sockets[0].getsockname()[1]}/")


@on_a_loop
async def test_a_file_is_refused_as_soon_as_it_is_known_to_be_too_large():
    pages = {
        "/fits": response(bytes(1 << 20)),
        "/declared": Stall(response(Content_Length=(1 << 20) + 1)),
        "/endless": Stall(response(bytes((1 << 20) + 1), Content_Length=None)),
    }
    async with serving(pages) as site:
        assert await fetch(site.url("/fits"), file_bytes=1 << 20) == [bytes(1 << 20)]
        for path in "/declared", "/endless":
            assert "larger than 1 MiB" in await refusal(site.url(path), file_bytes=1 << 20)
            await pages[path].ended.wait()


@on_a_loop
async def test_a_requests_links_share_an_allowance_and_a_repeated_one_counts_once():
    async with serving(dict.fromkeys(["/a", "/b", "/c"], response(bytes(1 << 19)))) as site:
        a, b, c = map(site.url, site.pages)
        assert len(await fetch(a, b, a, request_bytes=1 << 20)) == 3
        assert len(site.requests) == 2
        assert "bring more than 1 MiB" in await refusal(a, b, c, request_bytes=1 << 20)


@on_a_loop
async def test_a_compressed_file_is_measured_as_it_is_unpacked():
    small, bomb = (zlib.compress(data, wbits=31) for data in (b"image", bytes(64 << 20)))
    pages = {"/small": small, "/bomb": bomb}
    async with serving({p: response(b, Content_Encoding="gzip") for p, b in pages.items()}) as site:
        assert await fetch(site.url("/small")) == [b"image"]
        tracemalloc.start()
        try:
            assert "larger than 1 MiB" in await refusal(site.url("/bomb"), file_bytes=1 << 20)
            assert tracemalloc.get_traced_memory()[1] < 16 << 20
        finally:
            tracemalloc.stop()


@on_a_loop
async def test_a_host_that_is_silent_or_drips_runs_out_of_time():
    async def drip(reader, writer):
        writer.write(response(Content_Length=None))
        while not reader.at_eof():
            writer.write(b"x")
            await writer.drain()
            await asyncio.sleep(0.01)

    async with serving({"/silent": Stall(), "/drip": drip}) as site:
        for path in site.pages:
            assert "in the 0.2 seconds" in await refusal(site.url(path), request_seconds=0.2)


@on_a_loop
async def test_cancelling_hangs_up_and_starts_no_link_that_was_waiting():
    stalls = [Stall(), Stall(response(b"pic", Content_Length=7)), Stall()]
    async with serving({f"/{n}": stall for n, stall in enumerate(stalls)}) as site:
        task = asyncio.create_task(fetch(*map(site.url, site.pages), num_at_once=2))
        for stall in stalls[:2]:
            await stall.begun.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        for stall in stalls[:2]:
            await stall.ended.wait()
        assert site.num_connections == 2


@on_a_loop
async def test_the_first_failure_names_its_link_and_stops_the_others():
    stall = Stall()

    async def fail_later(reader, writer):
        await stall.begun.wait()

    async with serving({"/slow": stall, "/bad": fail_later}) as site:
        with pytest.raises(FetchError) as caught:
            await fetch(site.url("/slow"), site.url("/bad"))
        assert caught.value.url == site.url("/bad")
        await stall.ended.wait()
