"""Who may use a server that has no key: programs and its own page, and no other site's page."""

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from eyrie.cluster.settings import Settings
from eyrie.deploy.api.browser_guard import BrowserGuard
from tests.kit.rig import chat
from tests.kit.routed import CHAT, routed

FORM, JSON = "application/x-www-form-urlencoded", "application/json"
PROXIED = {"x-forwarded-for": "192.0.2.7"}


def status_of(headers, **settings):
    guard = BrowserGuard(PlainTextResponse("served"), Settings(**settings))
    return TestClient(guard).post(CHAT, headers={"host": "127.0.0.1:8000"} | headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"content-type": FORM},  # curl -d
        {"host": "localhost:9000"},  # an ssh tunnel
        {"host": "[::1]:9000"},
        {"host": "workstation:8000"},
        {"host": "host.docker.internal:8000"},
        {"host": "llm.example.com", **PROXIED},
        {"origin": "https://llm.example.com", "content-type": JSON},  # its page, behind a proxy
        {"origin": "http://127.0.0.1:8000", "content-type": "text/plain"},
    ],
    ids=str,
)
def test_programs_tunnels_proxies_and_its_own_page_are_served(headers):
    assert status_of(headers) == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example:8000"},
        {"host": "EVIL.example.:8000"},
        {"host": "evil.example"},
        {"host": "evil.example:8000", **PROXIED},
        {"host": "127.0.0.1.evil.example:8000"},
        {"origin": "https://evil.example", "content-type": "text/plain"},
        {"origin": "https://evil.example", "content-type": f"text/plain; {JSON}"},
        {"origin": "https://evil.example"},
        {"origin": "null", "content-type": FORM},
        {"origin": "http://127.0.0.1:3000", "content-type": FORM},
    ],
    ids=str,
)
def test_another_sites_page_is_refused(headers):
    assert status_of(headers) == 403


def test_the_flags_let_a_host_or_an_origin_in():
    host, origin = {"host": "llm.example:8000"}, {"origin": "https://app.example"}
    assert status_of(host, allowed_hosts="other.example, LLM.example") == 200
    assert status_of(origin, allowed_origins='["https://app.example"]') == 200
    assert status_of(host, host="0.0.0.0") == 200
    assert status_of(host, host="0.0.0.0", allowed_hosts="other.example") == 403


def test_the_routes_are_guarded_unless_they_have_a_key(text_model):
    foreign = {"host": "evil.example:8000", "authorization": "Bearer key"}
    with routed(text_model) as http:
        error = http.get("/v1/models", headers=foreign).json()["error"]
        assert error["code"] == "host_not_allowed"
    with routed(text_model, api_key="key") as http:
        assert http.post(CHAT, json=chat("Hi"), headers=foreign).status_code == 200
