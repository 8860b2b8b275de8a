"""The OpenAPI document, and requests that schemathesis makes up from it."""

import json
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyrie.deploy.api.protocol.bodies import ChatBody, CompletionBody
from tests.kit.live import live_server
from tests.kit.rig import assert_idle, chat
from tests.kit.server import wait_until
from tests.kit.tiny import WIDE

ROOT = Path(__file__).parents[3]
# Made-up bodies would mostly name another model, or ask for hundreds of long answers.
HOOKS = """
import schemathesis

@schemathesis.hook
def map_body(context, body):
    if not isinstance(body, dict):
        return body
    body = {name: value for name, value in body.items() if name != "model"}
    if "completions" in context.operation.path:
        body |= {"max_tokens": 3, "max_completion_tokens": None, "min_tokens": 0}
    if context.operation.path == "/v1/messages":
        body |= {"max_tokens": 3}
    if context.operation.path == "/v1/responses":
        body |= {"max_output_tokens": 3, "min_tokens": 0}
    return body
"""
EDGES = [
    0,
    -1,
    1,
    2**31,
    2**63,
    2**64,
    10**400,
    1e308,
    1e-320,
    0.5,
    True,
    "",
    "\0",
    "\ud83e",
    "auto",
]
ODD = st.recursive(
    st.sampled_from([*EDGES, None]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "5", "function", "schema", "\ud83e"]), inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def served(vision_model, drafter):
    with live_server(vision_model, drafter) as (url, engine):
        yield url, engine.coordinator.scheduler.stats
        scheduler = engine.coordinator.scheduler
        wait_until(lambda: not scheduler.running)
        assert_idle(scheduler)
        assert engine.coordinator.unready_reason is None


@pytest.fixture
def reaches_the_model(served):
    """A server that refused every request would give no 5xx either."""
    _, stats = served
    before = stats.decode_steps
    yield
    assert stats.decode_steps > before


@pytest.fixture(scope="module")
def http(served):
    with httpx2.Client(base_url=served[0], trust_env=False, timeout=60) as client:
        yield client


@pytest.mark.usefixtures("reaches_the_model")
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(served, tmp_path):
    url, _ = served
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks.py"')
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
    command += ["--checks", checks, "--phases", "fuzzing", "--max-examples", "40", "--seed", "0"]
    command += ["--suppress-health-check", "too_slow"]  # it times its own generator
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.usefixtures("reaches_the_model")
@pytest.mark.parametrize(
    ("route", "kind", "good"),
    [
        ("/v1/chat/completions", ChatBody, chat(WIDE, "?", temperature=1, max_tokens=3)),
        ("/v1/completions", CompletionBody, {"prompt": "Hi", "max_tokens": 3}),
    ],
)
def test_no_odd_value_in_a_good_request_gives_a_server_error(http, route, kind, good):
    names = [field.alias or name for name, field in kind.model_fields.items()]

    def check(name, value):
        response = http.post(route, content=json.dumps(good | {name: value}))
        assert response.status_code in (200, 400, 404), (name, value)
        assert (response.status_code == 200) == ('"error"' not in response.text)

    for name in set(names) - {"max_completion_tokens"}:
        for value in EDGES:
            check(name, value)
    settings(max_examples=100)(given(st.sampled_from(names), ODD)(check))()


def test_the_manual_names_every_route_and_field(http):
    pages = "api", "anthropic", "responses"
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    document = http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    fields = {name for key in schemas if "Body" in key for name in schemas[key]["properties"]}
    assert {name for name in fields if f"`{name}" not in manual} == set()
    assert [path for path in document["paths"] if f" {path}`" not in manual] == []
    assert len(fields) > 30
