"""The HTTP routes on the tiny vision model, without Ray."""

import json
import tomllib
import urllib.error
import urllib.request
from pathlib import Path

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from fastapi.testclient import TestClient
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from eyrie.cluster.settings import Settings
from eyrie.deploy.api import routes
from tests.kit import tiny
from tests.kit.live import live_server
from tests.kit.rig import chat, running_engine
from tests.kit.server import read_metrics
from tests.kit.tiny import WIDE

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SITE = "https://app.example"
JSON = {"type": "json_object"}
BYTES = tiny.tokenizer().backend_tokenizer


@pytest.fixture(scope="module")
def http(vision_model, drafter):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(running_engine(vision_model, drafter, [4])) as engine,
    ):
        settings = Settings(model=str(vision_model), api_key="key", allowed_origins=[SITE])
        app = routes.build_routes(engine, settings, "r1")
        client = TestClient(app, headers={"Authorization": "Bearer key"})
        client.portal = portal  # so that every request runs on the coordinator's loop
        yield client


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, done = [event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1]]
    assert done == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


def test_a_chat_completion_has_transformers_text_and_its_usage(http, oracle):
    reply = ChatCompletion.model_validate(http.post(CHAT, json=chat(WIDE, "?")).json(), strict=True)
    assert reply.choices[0].message.content == BYTES.decode(oracle.greedy((WIDE, "?"), 12)[0])
    assert reply.choices[0].finish_reason == "length"
    prompt_tokens = oracle.inputs(WIDE, "?").input_ids.numel()
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 12)
    assert reply.usage.total_tokens == prompt_tokens + 12


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_joins_to_the_unstreamed_text(http, include_usage):
    body = chat(WIDE, temperature=1, seed=4, max_tokens=40, ignore_eos=True)
    options = {"stream": True, "stream_options": {"include_usage": include_usage}}
    chunks = [
        ChatCompletionChunk.model_validate(event, strict=True)
        for event in events(http.post(CHAT, json=body | options))
    ]
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 40)
    choices = [chunk.choices[0] for chunk in chunks]
    whole = http.post(CHAT, json=body).json()["choices"][0]["message"]["content"]
    assert "".join(choice.delta.content for choice in choices) == whole
    assert choices[0].delta.role == "assistant"
    assert [c.finish_reason for c in choices] == [None] * (len(choices) - 1) + ["length"]
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(chunks[0].id, None)}


def test_a_text_completion_takes_text_or_ids_streamed_or_not(http, oracle):
    text = "<s>u:Hi<end_of_utterance>a:"
    expected = BYTES.decode(oracle.greedy(("Hi",), 16)[0])
    for prompt in text, [text], BYTES.encode(text).ids, [BYTES.encode(text).ids]:
        body = {"prompt": prompt, "temperature": 0}
        reply = Completion.model_validate(http.post(TEXT, json=body).json(), strict=True)
        assert reply.choices[0].text == expected
        chunks = events(http.post(TEXT, json=body | {"stream": True}))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}], ids=str)
def test_sampling_options_reach_the_sampler(http, options):
    def answer(**options):
        return http.post(CHAT, json=chat("Hi", seed=1, **options)).json()["choices"]

    assert answer(temperature=2, **options) == answer() != answer(temperature=2)


def test_nulls_and_neutral_values_are_accepted(http):
    extras = {
        "n": 1,
        "stop": None,
        "top_p": None,
        "presence_penalty": 0.0,
        "user": "u",
        "top_k": -1,
    }
    reply = http.post(CHAT, json=chat("Hi", max_completion_tokens=2, **extras))
    assert reply.json()["usage"]["completion_tokens"] == 2


def test_a_past_answer_may_be_given_in_any_of_openais_forms(http):
    def tokens(**fields):
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", **fields}]
        return http.post("/tokenize", json={"messages": messages}).json()["tokens"]

    assert tokens(content=[]) == tokens(content=None, annotations=[]) == tokens(content="")
    part = {"type": "refusal", "refusal": "No"}
    assert tokens(content=[part]) == tokens(content=None, refusal="No") == tokens(content="No")


def test_a_call_that_is_cut_off_does_not_pass_for_a_whole_one(tmp_path):
    model = tiny.write_llama(tmp_path, max_position_embeddings=1024)
    takes = {"properties": {"a": {"const": "cut ~"}}, "required": ["a"]}
    tools = [{"function": {"name": "f", "parameters": takes | {"additionalProperties": False}}}]
    body = chat("x", tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=400)
    with live_server(model, num_pages=1024) as (url, _):
        for ending, reason, last in (
            ({"stop": "~"}, "stop", '"cut '),
            ({"stop_token_ids": BYTES.encode("~").ids}, "stop", '"cut '),
            ({"stop_token_ids": [tiny.EOS]}, "tool_calls", "}"),
        ):
            response = httpx2.post(url + CHAT, json=body | ending, trust_env=False, timeout=60)
            (choice,) = response.json()["choices"]
            assert choice["finish_reason"] == reason
            assert choice["message"]["tool_calls"][0]["function"]["arguments"].endswith(last)


def test_equal_prompts_of_one_request_get_their_own_random_numbers(http):
    choices = http.post(TEXT, json={"prompt": ["Hi"] * 3, "ignore_eos": True}).json()["choices"]
    assert len({choice["text"] for choice in choices}) == 3


def test_too_many_logprobs_for_one_reply_must_be_streamed(http, monkeypatch):
    monkeypatch.setattr("eyrie.deploy.engine.inputs.MAX_UNSTREAMED_LOGPROBS", 20)
    body = chat("x", logprobs=True, top_logprobs=1)
    assert "or stream them" in http.post(CHAT, json=body | {"n": 2}).json()["error"]["message"]
    for change in {"n": 1}, {"n": 2, "stream": True}, {"n": 2, "max_tokens": 5}:
        assert http.post(CHAT, json=body | change).status_code == 200


@pytest.mark.parametrize(("origin", "is_allowed"), [(SITE, True), ("https://other.example", False)])
def test_only_an_allowed_origin_may_read_replies(http, origin, is_allowed):
    asking = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-stainless-lang",
        "Authorization": "",
    }
    assert http.options(CHAT, headers=asking).is_success == is_allowed
    for body in chat("x", stream=True), {}:
        headers = http.post(CHAT, json=body, headers={"Origin": origin}).headers
        assert headers.get("access-control-allow-origin") == (origin if is_allowed else None)


def test_json_that_breaks_its_schema_is_never_a_success(http):
    bodies = {"enum": [1, 2], "not": {"type": "integer"}}
    body = chat("x", response_format=JSON | {"schema": bodies})
    whole = http.post(CHAT, json=body)
    error = whole.json()["error"]
    assert (whole.status_code, error["code"]) == (400, "json_validate_failed")
    assert "'not'" in error["message"]
    stream = http.post(CHAT, json=body | {"stream": True}).text
    assert json.loads(stream.split("data: ")[-1]) == {"error": error}
    assert '"finish_reason":"stop"' not in stream.replace(" ", "")


def linked(url):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        (CHAT, {}, 400, "messages: Field required"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "x"}]}, 400, "messages.0.role"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "tool_calls.0"),
        (CHAT, chat("x", model="gpt-4o"), 404, "'gpt-4o' is not served"),
        (CHAT, chat("x", temperature=-1), 400, "temperature"),
        (CHAT, chat("x", top_p=1.1), 400, "top_p"),
        (CHAT, chat("x", seed=2**64), 400, "seed"),
        (CHAT, chat("x", max_tokens=0), 400, "max_tokens"),
        (CHAT, chat("x" * 506), 400, "has 512, which leaves no room"),
        (CHAT, chat("x" * 100_000), 400, "512 tokens, and the prompt is far longer"),
        (CHAT, chat("x", n=129), 400, "n: Input should be less than or equal to 128"),
        (CHAT, chat("x", best_of=2), 400, "'best_of' is not supported"),
        (CHAT, chat("x", temprature=2), 400, "did you mean 'temperature'?"),
        (CHAT, chat("x", stop=["x"] * 65), 400, "at most 64 items"),
        (CHAT, chat("x", top_logprobs=2), 400, "needs logprobs"),
        (CHAT, chat("x", logprobs=True, top_logprobs=21), 400, "top_logprobs"),
        (CHAT, chat("x", logit_bias={"304": 1}), 400, "logit_bias has a token id outside"),
        (CHAT, chat("x", logit_bias={str(2**64): 1}), 400, "logit_bias has a token id outside"),
        (CHAT, chat("x", logit_bias={"cat": 1}), 400, "logit_bias.cat"),
        (CHAT, chat("x", stop_token_ids=[-1]), 400, "stop_token_ids has a token id outside"),
        (
            CHAT,
            chat("x", min_tokens=13),
            400,
            "min_tokens is 13, but the completion may have only 12",
        ),
        (CHAT, chat("x", min_tokens=2**64, max_tokens=None), 400, "may have only 505"),
        (CHAT, chat("x", tool_choice="required"), 400, "tools is empty"),
        (CHAT, chat("x", response_format={"type": "json_schema"}), 400, "needs the field"),
        (CHAT, chat("x", response_format=JSON, ignore_eos=True), 400, "ignore_eos cannot be used"),
        (CHAT, chat("x", response_format=JSON | {"schema": {"not": {}}}), 400, "response_format"),
        (CHAT, chat("x", response_format={"schema": {}}), 400, "needs the type json_schema"),
        (CHAT, chat("x", response_format=JSON | {"json_schema": {"enum": [1]}}), 400, "'enum' is"),
        (CHAT, chat("x", response_format=JSON | {"shema": {}}), 400, "mean 'schema'?"),
        (CHAT, chat("x", tools=[{"function": {"name": "f", "args": {}}}]), 400, "'args' is not"),
        (CHAT, chat("x", tool_choice={"type": "allowed_tools"}), 400, "tool_choice.type"),
        (CHAT, {"messages": [{"role": "user", "contents": "x"}]}, 400, "mean 'content'?"),
        (CHAT, {"messages": [{"role": "user", "content": "x", "images": [1]}]}, 400, "'images'"),
        (CHAT, {"messages": [{"role": "assistant", "prefix": True}]}, 400, "'prefix' is not"),
        (CHAT, chat(WIDE, prompt_embeds="AAAA"), 400, "'prompt_embeds' is not supported"),
        (CHAT, chat(WIDE, b"text"), 400, "image 2 cannot be used: it is not an image"),
        (CHAT, linked("/etc/passwd"), 400, "own files are not read"),
        (CHAT, linked("data:image/png;base64,*"), 400, "valid base64"),
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": [tiny.VOCAB_SIZE]}, 400, "outside 0 to 303"),
        (TEXT, {"prompt": [-1]}, 400, "outside 0 to 303"),
        (TEXT, {"prompt": ["a", ""]}, 400, "empty"),
        (TEXT, {"prompt": ["a", "b"], "n": 65}, 400, "n times the number of prompts"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "'suffix' is not supported"),
        ("/v1/nothing", {}, 404, "POST /v1/chat/completions, POST /v1/completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_before_any_stream_begins(
    http, route, body, status, cause, stream
):
    response = http.post(route, json=body | {"stream": stream})
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert http.post(CHAT, json=chat("x", max_tokens=1)).status_code == 200


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff", b'{"prompt": "a", "top_p": NaN}', b"[" * 10_000]
)
def test_a_malformed_body_is_a_400(http, content):
    assert http.post(TEXT, content=content).status_code == 400


def test_an_oversized_body_is_a_413_whether_or_not_it_says_so(http, monkeypatch):
    monkeypatch.setattr("eyrie.deploy.api.http.MAX_BODY_BYTES", 1 << 20)
    claim = {"Content-Length": str((1 << 20) + 1)}
    for content, headers in (b'{"prompt": "x"}', claim), (iter([b" " * (1 << 20), b"{}"]), {}):
        response = http.post(TEXT, content=content, headers=headers)
        assert (response.status_code, "1 MiB" in response.text) == (413, True)


def test_a_client_that_closes_its_connection_still_sees_why_it_was_refused(text_model, monkeypatch):
    monkeypatch.setattr("eyrie.deploy.api.http.MAX_BODY_BYTES", 1000)
    send = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with live_server(text_model) as (url, _):
        for route, size, status in (CHAT, 1 << 25, 413), ("/v2", 1 << 25, 404), (CHAT, 10, 400):
            with pytest.raises(urllib.error.HTTPError) as refusal:
                send(url + route, bytes(size))
            assert refusal.value.code == status


def test_a_body_of_countless_values_is_refused_unparsed(http):
    response = http.post(TEXT, content=b'{"prompt": "x", "user": [%b[]]}' % (b"[]," * 600_000))
    assert (response.status_code, "1,048,576" in response.text) == (413, True)


def test_errors_name_their_field_and_have_openais_codes(http):
    def fault(response):
        return tuple(response.json()["error"][key] for key in ("param", "code"))

    assert fault(http.post(CHAT, json=chat("x", top_p=7))) == ("top_p", None)
    assert fault(http.post(CHAT, json=chat("x", model="o9"))) == ("model", "model_not_found")
    for length in 506, 100_000:
        assert fault(http.post(CHAT, json=chat("x" * length)))[1] == "context_length_exceeded"
    assert fault(http.get("/v1/models", headers={"Authorization": ""})) == (None, "invalid_api_key")
    wrong_method = http.get(CHAT)
    assert (wrong_method.status_code, wrong_method.headers["Allow"]) == (405, "POST")
    assert fault(wrong_method) == (None, None)


def test_tokenize_gives_the_prompt_that_the_model_sees(http, oracle):
    seen = http.post("/tokenize", json={"messages": chat(WIDE, "?")["messages"]}).json()
    expected = oracle.inputs(WIDE, "?").input_ids[0].tolist()
    assert seen == {
        "tokens": expected,
        "count": len(expected),
        "token_strs": None,
        "max_model_len": 512,
    }

    text = "<s>é" + "x" * 600  # more than the context
    raw = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (raw["count"], raw["token_strs"][:2]) == (603, ["<s>", "Ã"])
    assert http.post("/detokenize", json={"tokens": raw["tokens"]}).json() == {"prompt": text}
    for route, body in ("/tokenize", {}), ("/detokenize", {"tokens": [2**64]}):
        assert http.post(route, json=body).status_code == 400


def test_the_version_is_the_distributions(http):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert http.get("/version").json() == {"version": project["version"]}


@pytest.mark.parametrize("header", [b"", b"Bearer", b"Bearer ke", b"Basic key", b"Bearer \xe9"])
def test_the_key_guards_every_route_but_health(http, header):
    headers = {"Authorization": header}
    for route in "/v1/models", "/v1/models/x", "/metrics", "/cluster", "/version", "/openapi.json":
        assert http.get(route, headers=headers).status_code == 401
    for route in CHAT, TEXT, "/tokenize", "/detokenize":
        assert http.post(route, json={}, headers=headers).status_code == 401
    assert http.get("/health", headers=headers).status_code == 200


def test_models_and_cluster_describe_what_is_served(http, vision_model):
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == [str(vision_model)]
    (replica,) = http.get("/cluster").json()["replicas"]
    assert [(worker["role"], worker["layers"]) for worker in replica["workers"]] == [
        ("encoder", None),
        ("stage", [0, 4]),
        ("stage", [4, 8]),
        ("drafter", None),
    ]


def test_metrics_account_for_every_token(http, vision_model):
    before = read_metrics(http.get("/metrics").text)
    body = chat(tiny.image(99), ignore_eos=True)
    usages = [http.post(CHAT, json=body).json()["usage"] for _ in range(2)]
    text = http.get("/metrics").text
    added = {name: value - before[name] for name, value in read_metrics(text).items()}
    assert added["generation_tokens_total"] == 24
    assert added["decode_steps_total"] + added["spec_decode_num_accepted_tokens_total"] == 22
    assert 0 < added["spec_decode_num_drafts_total"] <= added["decode_steps_total"]
    accepted, rejected = (
        sum(usage["completion_tokens_details"][f"{fate}_prediction_tokens"] for usage in usages)
        for fate in ("accepted", "rejected")
    )
    assert accepted == added["spec_decode_num_accepted_tokens_total"]
    assert accepted + rejected == added["spec_decode_num_draft_tokens_total"]
    assert (added["encoder_cache_misses_total"], added["encoder_cache_hits_total"]) == (1, 1)
    assert f'eyrie:num_requests_running{{model_name="{vision_model}",replica="r1"}} 0.0' in text
