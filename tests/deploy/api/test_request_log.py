"""What the log and the metrics say of requests and refusals."""

import asyncio
import json
import logging
import re

import pytest

from eyrie.cluster.errors import RequestError
from eyrie.cluster.messages import EncodeImage
from eyrie.deploy.api.paths import BODY_OF_PATH
from eyrie.deploy.engine.request_log import RequestLogger
from eyrie.deploy.log_lines import explain
from tests.kit import tiny
from tests.kit.killable import serving, until
from tests.kit.rig import chat
from tests.kit.routed import CHAT, routed
from tests.kit.server import read_metrics

_FIELD = r'(\w+)=("(?:\\.|[^"\\])*"|[^\s"]+)(?: |$)'


def read_line(line):
    assert re.fullmatch(f"(?:{_FIELD})+", line) and line.isascii() and line.isprintable()
    pairs = re.findall(_FIELD, line)
    assert len(dict(pairs)) == len(pairs)
    return {name: json.loads(value) if value[0] == '"' else value for name, value in pairs}


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "eyrie.requests")
    return lambda: [read_line(r.message) for r in caplog.records if r.name == "eyrie.requests"]


@pytest.fixture(scope="module")
def http(text_model):
    with routed(text_model, api_key="key") as client:
        client.headers["x-api-key"] = "key"
        yield client


@pytest.mark.parametrize("route", BODY_OF_PATH)
def test_each_refusal_has_one_line_with_its_route_and_reason(http, logged, route):
    http.post(route, headers={"x-api-key": "guess"})
    http.post(route, content="{secret")
    http.get(route)
    http.options(route, headers={"origin": "http://a", "access-control-request-method": "POST"})
    assert [(line["route"], line["outcome"], line["reason"][:21]) for line in logged()] == [
        (route, "401", "send the server's API"),
        (route, "400", "Invalid JSON"),
        (route, "405", "this route takes POST"),
        (route, "400", "Bad Request"),
    ]


def test_reading_routes_are_logged_only_if_they_refuse(http, logged):
    for route in "/health", "/metrics", "/v1/models", "/", "/v1/models/other":
        http.get(route)
    assert [line["code"] for line in logged()] == ["model_not_found"]


def test_a_crash_is_logged_without_its_message(http, logged, monkeypatch):
    monkeypatch.setattr("eyrie.deploy.api.routes.expose", lambda _: {}["secret"])
    with pytest.raises(KeyError):
        http.get("/metrics")
    assert [(line["outcome"], line["reason"]) for line in logged()] == [("500", "KeyError")]


def test_a_bug_is_logged_once_with_its_frames_and_without_its_message(caplog):
    requests, text = RequestLogger(), "secret"
    with pytest.raises(KeyError), requests.tracking(CHAT) as stats, requests.logging_failure(stats):
        raise KeyError(text)
    assert caplog.text.count("raise KeyError(text)") == 1
    assert text not in caplog.text


def test_a_clients_words_cannot_forge_a_line(http, logged):
    forged = b'a" outcome=stop\x1b[2J\x85\\'
    http.get("/v2%0Arequest=1%E2%80%A8?key=secret", headers={b"x-request-id": forged})
    http.post(CHAT, json=chat("Hi", max_tokens=1), headers={"x-request-id": "b" * 9000})
    unknown, served = logged()
    assert (unknown["route"], unknown["reason"]) == ("/v2\nrequest=1\u2028", "no such route")
    assert unknown["x_request_id"].startswith('a" outcome=stop\x1b')
    assert (served["outcome"], served["x_request_id"]) == ("length", "b" * 256)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("temperature: Input should be less than 2", None),
        ("the model's template refused it: secret: secret", "the model's template refused it"),
        ("""a 'x: \\'secret"' or "it's secret" is bad""", "a '...' or '...' is bad"),
        ("n: not '" + "secret " * 999 + "'", "n: not '...'"),
    ],
    ids=["field", "cause", "quotes", "long"],
)
def test_a_reason_leaves_out_the_requests_text(message, reason):
    assert explain(RequestError(message))["reason"] == (reason or message)


def test_the_waits_add_up_to_the_time_to_the_first_token(vision_model, logged):
    """The request is held for 0.1 s in admission, and again by the encoder."""

    async def slow_body():
        await asyncio.sleep(0.11)
        yield json.dumps(chat(tiny.image(5), "Hi")).encode()

    async def run():
        async with serving(vision_model) as (engine, http):
            pipeline, held = engine.coordinator.pipeline, []
            send = pipeline.send
            pipeline.send = lambda c: (held.append if isinstance(c, EncodeImage) else send)(c)
            reply = asyncio.create_task(http.post(CHAT, content=slow_body()))
            await until(lambda: engine.coordinator.status().num_awaiting_encoder)
            assert read_metrics((await http.get("/metrics")).text)["num_requests_awaiting_encoder"]
            await asyncio.sleep(0.11)
            send(*held)
            await reply
            await http.post(CHAT, json=chat("Another", tiny.image(5)))
            return read_metrics((await http.get("/metrics")).text)

    figures = asyncio.run(run())
    slow, cached = logged()
    parts = {
        name: float(slow[f"{name}_s"]) for name in ("admission", "queue", "encoder", "prefill")
    }
    assert min(parts["admission"], parts["encoder"]) >= 0.1 and min(parts.values()) >= 0
    assert sum(parts.values()) == pytest.approx(float(slow["first_token_s"]), abs=0.003)
    assert cached["encoder_s"] == "0.000"
    names = "admission", "queue", "encoder_wait", "prefill"
    total = sum(figures[f"request_{name}_time_seconds_sum"] for name in names)
    assert total == pytest.approx(figures["time_to_first_token_seconds_sum"])
    assert figures["num_requests_awaiting_encoder"] == 0
