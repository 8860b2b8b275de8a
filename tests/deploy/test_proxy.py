"""What is added to Serve's HTTP proxy, with a stand-in for the proxy."""

import asyncio

import pytest
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.testclient import TestClient

from eyrie.deploy.api import uploads
from eyrie.deploy.api.paths import BODY_OF_PATH
from eyrie.deploy.proxy import BufferBodies, ReplicaErrors, RequestIds

CHAT = "/v1/chat/completions"
HANG_UP = {"type": "http.disconnect"}


@pytest.mark.parametrize(
    ("path", "status", "expected"),
    [("/health", 408, 503), ("/health", 404, 503), (CHAT, 503, 503), (CHAT, 429, 429)],
)
def test_the_proxys_own_errors_get_openais_shape(path, status, expected):
    response = TestClient(ReplicaErrors(PlainTextResponse("Serve's words", status))).get(path)
    assert (response.status_code, response.headers["retry-after"]) == (expected, "1")
    assert "replica" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "original"),
    [
        (CHAT, JSONResponse({"error": "ours"}, 404)),
        (CHAT, PlainTextResponse("Disallowed CORS origin", 400)),
        ("/health", PlainTextResponse("")),
        ("/another-app", PlainTextResponse("theirs", 404)),
    ],
)
def test_other_responses_pass_unchanged(path, original):
    response = TestClient(ReplicaErrors(original)).get(path)
    assert (response.status_code, response.content) == (original.status_code, original.body)


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
@pytest.mark.parametrize("path", BODY_OF_PATH)
def test_an_oversized_body_never_reaches_the_proxy(path, connection, monkeypatch):
    monkeypatch.setattr("eyrie.deploy.api.http.MAX_BODY_BYTES", 1 << 20)
    http = TestClient(BufferBodies(PlainTextResponse("taken")), headers={"connection": connection})
    largest = bytes(1 << 20)
    refusal = http.post(path, content=largest + b" ")
    assert (refusal.status_code, "1 MiB" in refusal.json()["error"]["message"]) == (413, True)
    assert http.post(path, content=largest).text == "taken"
    assert http.post("/v1/another-app", content=largest + b" ").text == "taken"


def upload(messages):
    """What the proxy receives of a body with no declared length, and the statuses of replies."""
    pending, received, statuses = iter(messages), [], []

    async def serve(scope, receive, send):
        while (message := await receive()) != HANG_UP:
            received.append(message)

    async def receive():
        return next(pending, None) or await asyncio.Future()

    async def send(message):
        statuses.extend([message["status"]] if "status" in message else [])

    scope = {"type": "http", "path": "/tokenize", "headers": [(b"transfer-encoding", b"chunked")]}
    asyncio.run(BufferBodies(serve)(scope, receive, send))
    return received, statuses


def chunk(body, more_body=True):
    return {"type": "http.request", "body": body, "more_body": more_body}


@pytest.mark.parametrize("pieces", [[b""], [b"abcd"], [b"a", b"", b"bcd", b""]])
def test_a_chunked_body_that_fits_arrives_whole_and_then_the_hang_up(pieces, monkeypatch):
    monkeypatch.setattr("eyrie.deploy.api.http.MAX_BODY_BYTES", 4)
    received, statuses = upload([*map(chunk, pieces[:-1]), chunk(pieces[-1], False), HANG_UP])
    assert b"".join(message["body"] for message in received) == b"".join(pieces)
    assert [bool(message.get("more_body")) for message in received] == [True, False]
    assert statuses == []


def test_a_chunked_body_is_refused_as_soon_as_it_is_too_large(monkeypatch):
    monkeypatch.setattr("eyrie.deploy.api.http.MAX_BODY_BYTES", 4)
    assert upload([chunk(b"abcd"), chunk(b"e")]) == ([], [413])


def test_a_body_that_stalls_is_given_up(monkeypatch):
    monkeypatch.setattr("eyrie.deploy.api.http.STALL_S", 0.05)
    monkeypatch.setattr(uploads, "_TICK_S", 0.01)
    assert upload([chunk(b"a")]) == ([], [408])


def test_a_chunked_body_that_is_broken_off_goes_nowhere():
    assert upload([chunk(b"a"), HANG_UP]) == ([], [])


def test_a_replica_that_dies_gives_a_503_or_an_error_event():
    async def dies_at_once(scope, receive, send):
        pass

    async def dies_in_mid_stream(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"data: {}\n\n", "more_body": True})

    assert TestClient(ReplicaErrors(dies_at_once)).post(CHAT).status_code == 503
    _, last, _ = TestClient(ReplicaErrors(dies_in_mid_stream)).post(CHAT).text.split("\n\n")
    assert last.startswith('data: {"error":') and "the replica was lost" in last

    refusal = TestClient(ReplicaErrors(dies_at_once)).post("/v1/messages")
    assert refusal.json()["error"]["type"] == "overloaded_error"
    stream = TestClient(ReplicaErrors(dies_in_mid_stream)).post("/v1/messages")
    assert '\n\nevent: error\ndata: {"type":"error"' in stream.text


def test_the_proxys_refusals_are_logged_and_carry_the_requests_id(caplog, monkeypatch):
    monkeypatch.setattr("eyrie.deploy.api.http.MAX_BODY_BYTES", 0)
    http = TestClient(RequestIds(ReplicaErrors(BufferBodies(PlainTextResponse("", 404)))))
    too_large = http.post(CHAT, content="x", headers={"x-request-id": "trace-1"})
    unserved = http.get("/metrics")
    http.get("/health")
    assert too_large.headers["x-request-id"] == "trace-1"
    assert caplog.messages == [
        f'route={CHAT} outcome=413 reason="the body is larger than 0 MiB; '
        'send a large file by its URL" x_request_id=trace-1',
        'route=/metrics outcome=503 reason="no replica answered" '
        f"x_request_id={unserved.headers['x-request-id']}",
    ]


def test_a_request_id_is_made_printable_and_returned_once():
    async def serve(scope, receive, send):
        (seen,) = (value.decode() for name, value in scope["headers"] if name == b"x-request-id")
        await PlainTextResponse(seen, headers={"X-Request-ID": seen})(scope, receive, send)

    given = [("x-request-id", "a\r\nb: c" + "d" * 999), ("x-request-id", "second")]
    response = TestClient(RequestIds(serve)).get("/version", headers=given)
    assert response.headers["x-request-id"] == response.text == "a%0D%0Ab:%20c".ljust(128, "d")


def test_a_client_that_leaves_is_not_logged_as_a_lost_replica(caplog):
    async def run():
        client = Uploader(ReplicaErrors(lambda scope, receive, send: receive()), HANG_UP)
        await client.task
        return client.statuses

    assert (asyncio.run(run()), caplog.messages) == ([], [])


class Uploader:
    """One client of a proxy. It sends what is put into its queue."""

    def __init__(self, app, *messages):
        self.queue, self.statuses = asyncio.Queue(), []
        for message in messages:
            self.queue.put_nowait(message)
        scope = {"type": "http", "path": CHAT, "headers": []}
        self.task = asyncio.create_task(app(scope, self.queue.get, self._send))

    async def _send(self, message):
        self.statuses.extend([message["status"]] if "status" in message else [])


def test_a_full_buffer_pauses_quick_uploads_and_ends_a_slow_one(monkeypatch):
    for name, value in {"BUFFER_BYTES": 10, "SLOW_S": 0.05, "_TICK_S": 0.01}.items():
        monkeypatch.setattr(uploads, name, value)
    sizes = []

    async def replica(scope, receive, send):
        sizes.append(app.buffer.num_bytes)
        await PlainTextResponse((await receive())["body"])(scope, receive, send)

    async def run():
        slow = Uploader(app, chunk(bytes(10)))
        await asyncio.sleep(0.2)
        assert slow.statuses == []  # it harms nobody yet
        pieces = chunk(b"a"), chunk(bytes(8)), chunk(b"z", False)
        quick = [Uploader(app, *pieces) for _ in range(5)]
        await asyncio.wait_for(asyncio.gather(*(each.task for each in [slow, *quick])), 30)
        return [each.statuses for each in [slow, *quick]]

    app = BufferBodies(replica)
    assert asyncio.run(run()) == [[429]] + [[200]] * 5
    assert max(sizes) < 25  # of 60
    assert app.buffer.num_bytes == 0
