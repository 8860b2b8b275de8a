"""Anthropic's SDK against a tiny vision model, and a text model that is made to follow a script."""

import json
from base64 import b64encode

import anthropic
import httpx2
import pytest

from eyrie.deploy.api.anthropic.bodies import MessagesBody
from tests.kit import tiny
from tests.kit.anthropic_sdk import connect, created_and_streamed, prompt_tokens
from tests.kit.live import MODEL, live_server
from tests.kit.rig import message
from tests.kit.scripted_blocks import WORDS, favour
from tests.kit.sdk import Bird
from tests.kit.templates import BLOCKS, THOROUGH

KEY = "key"
QUESTION = {"role": "user", "content": "Go"}
ASK = {"model": MODEL, "messages": [QUESTION]}
THEN = "<|end_message|><|message_model|>"
THINK, SAY = "<|content_thinking|>", "<|content_text|>"
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "day": {"type": "string"}}}
LOOK = {"name": "look", "description": "Looks", "input_schema": CITY}
PING = {"name": "ping", "input_schema": {"type": "object", "additionalProperties": False}}
PNG = tiny.image(1)
IMAGE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": b64encode(PNG).decode()},
}


def text(words, **options):
    return {"type": "text", "text": words} | options


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(call_id, content, **options):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content} | options


def call(name, **arguments):
    written = json.dumps(
        {"name": name, "args": arguments}, separators=(",", ":"), ensure_ascii=False
    )
    return f"{name}<|content_invoke_tool_json|>{written}"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    model = tiny.write_llama(tmp_path_factory.mktemp("blocks"), max_position_embeddings=2048)
    WORDS.save_pretrained(model)
    with live_server(model, num_pages=1024, chat_template=BLOCKS) as (url, _):
        yield connect(url, api_key="none")


@pytest.fixture
def script(scripted, monkeypatch):
    """Makes the model want to write `written`, and gives the request. The grammar still decides."""

    def script(written, max_tokens=300, stop_sequences=(), **fields):
        start = scripted.messages.count_tokens(**ASK | fields).input_tokens
        favour(monkeypatch, written, start)
        return ASK | fields | {"max_tokens": max_tokens, "stop_sequences": list(stop_sequences)}

    return script


@pytest.fixture(scope="module")
def served(vision_model):
    template = "{% if enable_thinking %}(think){% endif %}{{ reasoning_effort }}" + THOROUGH
    with live_server(vision_model, api_key=KEY, chat_template=template) as (url, engine):
        yield url, engine


@pytest.fixture(scope="module")
def client(served):
    return connect(served[0], api_key=KEY)


@pytest.fixture(scope="module")
def http(served):
    with httpx2.Client(base_url=served[0], headers={"x-api-key": KEY}, trust_env=False) as http:
        yield http


@pytest.fixture
def prompt_of(served, client, monkeypatch):
    """The text that the model would get, with one marker for each image."""
    prompts, texts = served[1].input_processor.prompts, []
    encode = prompts.encode_chat

    def watch(*given):
        texts.append(prompts.tokenizer.decode(ids := encode(*given), False))
        return ids

    def prompt_of(**fields):
        client.messages.count_tokens(**ASK | fields)
        return texts.pop()

    monkeypatch.setattr(prompts, "encode_chat", watch)
    return prompt_of


def test_an_answer_about_an_image_is_that_of_the_chat_route(client, http):
    sampling = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "seed": 3}
    fields = {"model": MODEL, "system": "Be brief", "messages": [user(IMAGE, text("What?"))]}
    reply = created_and_streamed(client, **fields, max_tokens=12, extra_body=sampling)
    messages = [message("Be brief", role="system"), message(PNG, "What?")]
    chat = http.post(
        "/v1/chat/completions", json={"messages": messages, "max_tokens": 12} | sampling
    ).json()
    assert [block.text for block in reply.content] == [chat["choices"][0]["message"]["content"]]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 12)
    counted = client.messages.count_tokens(**fields).input_tokens
    assert counted == reply.usage.input_tokens == chat["usage"]["prompt_tokens"]

    again = client.messages.create(**fields, max_tokens=1)
    assert again.usage.input_tokens < prompt_tokens(again) == counted


def test_a_turn_of_thinking_and_calls_that_is_sent_back_comes_from_the_cache(scripted, script):
    calls = f"{call('look', city='Zürich')}{THEN}{call('ping')}"
    fields = script(f"{THINK}Hm.{THEN}{SAY}Wait{THEN}{calls}", tools=[LOOK, PING])
    reply = created_and_streamed(scripted, **fields)
    thought, remark, look, ping = reply.content
    assert (thought.thinking, remark.text, reply.stop_reason) == ("Hm.", "Wait", "tool_use")
    assert (look.name, look.input) == ("look", {"city": "Zürich"})
    assert (ping.name, ping.input) == ("ping", {})
    assert thought.signature and look.id != ping.id

    first = scripted.messages.create(**script(f"{THINK}Hm.{THEN}{call('ping')}", tools=[PING]))
    turn = {"role": "assistant", "content": first.content}
    messages = [QUESTION, turn, user(result(first.content[1].id, "Ok"))]
    later = scripted.messages.create(**script(f"{SAY}Done", messages=messages, tools=[PING]))
    assert (later.content[0].text, later.stop_reason) == ("Done", "end_turn")
    assert (
        later.usage.cache_read_input_tokens > prompt_tokens(first) + first.usage.output_tokens - 8
    )


def test_each_block_of_a_stream_stops_before_the_next_starts(scripted, script):
    stream = scripted.messages.create(**script(f"{THINK}a{THEN}{SAY}b"), stream=True)
    assert [(e.type.split("_")[-1], getattr(e, "index", None)) for e in stream] == [
        ("start", None),
        *[("start", 0), ("delta", 0), ("delta", 0), ("stop", 0)],
        *[("start", 1), ("delta", 1), ("stop", 1)],
        *[("delta", None), ("stop", None)],
    ]


@pytest.mark.parametrize(
    ("choice", "written", "expected"),
    [
        ({"type": "any"}, f"{call('ping')}{THEN}{call('look')}", ["ping", "look"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, call("ping"), ["ping"]),
        ({"type": "tool", "name": "look"}, call("look"), ["look"]),
    ],
)
def test_a_call_that_the_choice_allows_is_made(scripted, script, choice, written, expected):
    reply = scripted.messages.create(**script(written, tools=[LOOK, PING], tool_choice=choice))
    assert [block.name for block in reply.content] == expected


@pytest.mark.parametrize(
    ("choice", "written", "banned"),
    [
        ({"type": "none"}, call("ping"), "ping"),
        ({"type": "tool", "name": "look"}, call("ping"), "ping"),
        (
            {"type": "any", "disable_parallel_tool_use": True},
            call("ping") + THEN + call("look"),
            "look",
        ),
    ],
)
def test_a_call_that_the_choice_forbids_is_not(scripted, script, choice, written, banned):
    fields = script(written, 80, tools=[LOOK, PING], tool_choice=choice)
    reply = scripted.messages.create(**fields)
    assert banned not in [block.name for block in reply.content if block.type == "tool_use"]


def test_a_call_that_is_cut_short_keeps_its_finished_values(scripted, script):
    written = call("look", city="Oslo", day="Monday")
    fields = script(written, len(WORDS.encode(written)) - 5, tools=[LOOK])
    reply = created_and_streamed(scripted, **fields)
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {"city": "Oslo"})


def test_the_stop_sequence_that_matched_is_named(scripted, script):
    fields = script(f"{THINK}two{THEN}{SAY}one two three", stop_sequences=["three", " two", "x"])
    reply = created_and_streamed(scripted, **fields)
    assert reply.content[1].text == "one"
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", " two")


def test_an_answer_that_fills_the_context_says_so(scripted, script):
    fields = script(SAY + "a" * 99, messages=[user(text("x" * 2030))])
    assert scripted.messages.create(**fields).stop_reason == "model_context_window_exceeded"


def test_structured_output_is_enforced(scripted, script):
    fields = script(SAY + '{"kind":"eagle","is_flying":true,"eggs":null}')
    bird = scripted.messages.parse(**fields, output_format=Bird).parsed_output
    assert bird == Bird(kind="eagle", is_flying=True, eggs=None)
    only = {"type": "json_schema", "schema": {"const": "egret"}}
    for option in {"output_config": {"format": only}}, {"output_format": only}:
        reply = scripted.messages.create(**script(SAY + '"eagle"'), extra_body=option)
        assert json.loads(reply.content[0].text) == "egret"


def test_system_blocks_are_joined_without_the_billing_header(prompt_of):
    cached = text("Two", cache_control={"type": "ephemeral"})
    system = [text("x-anthropic-billing-header: cch=1a"), text("One"), cached]
    assert prompt_of(system=system) == prompt_of(system="One\nTwo")
    assert "[system|One\nTwo]" in prompt_of(system=system)
    assert "system" not in prompt_of(system="")


def test_a_result_keeps_its_image_and_shows_its_failure(prompt_of):
    use = {"type": "tool_use", "id": "t1", "name": "ping", "input": {}}

    def prompt(*content, **options):
        answer = user(result("t1", *content, **options), text("So?"))
        return prompt_of(messages=[QUESTION, {"role": "assistant", "content": [use]}, answer])

    assert "[tool|t1See<image>]<end_of_utterance>[user|So?]" in prompt([text("See"), IMAGE])
    assert "[tool|t1Error:\nGone]" in prompt("Gone", is_error=True)
    assert "[tool|t1Error:\nGone]" in prompt([text("Gone")], status="failed")


def test_thinking_effort_and_examples_reach_the_template(prompt_of):
    enabled = {"type": "enabled", "budget_tokens": 1024}
    assert "(think)low<s>" in prompt_of(thinking=enabled, output_config={"effort": "low"})
    assert "none<s>" in prompt_of(thinking={"type": "disabled"})
    assert "(think)" not in prompt_of() + prompt_of(thinking={"type": "disabled"})
    assert "Oslo" in prompt_of(tools=[LOOK | {"input_examples": [{"city": "Oslo"}]}])


def test_harmless_fields_are_ignored(client):
    edit = {"type": "clear_thinking_20251015", "keep": "all"}
    fields = {"metadata": {"user_id": "u"}, "context_management": {"edits": [edit]}}
    reply = client.beta.messages.create(**ASK, **fields, max_tokens=1, extra_body={"novel": 1})
    assert reply.usage.output_tokens == 1


CITED = {
    "type": "document",
    "source": {"type": "text", "data": "x"},
    "citations": {"enabled": True},
}
UNRESIZED = IMAGE | {"transformations": {"oversized_image": "error"}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"temperature": 3}, "temperature"),
        ({"stop_sequences": ["x"] * 65}, "stop_sequences: "),
        ({"system": [IMAGE]}, "system.0.type"),
        ({"system": "x", "messages": [user(text(5))]}, "messages.0.content.0"),
        ({"messages": [user(text("x"), CITED)]}, "content.1: a document's citations"),
        ({"messages": [user(result("t", [{"type": "search_result"}]))]}, "'search_result'"),
        ({"messages": [user(UNRESIZED)]}, "oversized_image"),
        ({"messages": [user(IMAGE | {"source": {"type": "file", "file_id": "f"}})]}, "base64"),
        (
            {
                "messages": [QUESTION, {"role": "assistant", "content": "{"}],
                "output_format": {"type": "json_schema", "schema": {}},
            },
            "prefill",
        ),
        ({"messages": [user(text("x" * 600))]}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "'web_search_20250305'"),
        ({"tools": [PING | {"defer_loading": True}]}, "defer_loading"),
        ({"tools": [PING], "tool_choice": {"type": "tool", "name": "look"}}, "'look'"),
        ({"mcp_servers": [{"name": "s"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_format": {"type": "json_schema", "schema": {"type": 5}}}, "output_config.format"),
    ],
)
def test_a_refusal_names_its_cause(client, change, words):
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**ASK, max_tokens=1, stream=True, extra_body=change)
    assert refused.value.body["error"]["type"] == "invalid_request_error"
    assert words in refused.value.body["error"]["message"]


def test_no_odd_value_gives_a_server_error(http):
    names = "system", "messages", "tools", "tool_choice", "thinking", "output_config"
    odd = [5, "\ud83e", [5], [{}], {"type": []}, [user(5)], [user(result("t", {"a": 1}))]]
    for name in *names, "context_management", "stop_sequences", "top_k":
        for value in odd:
            body = json.dumps(ASK | {"max_tokens": 1, name: value})
            assert http.post("/v1/messages", content=body).status_code in (200, 400), body


def test_the_key_may_be_in_either_header_and_other_errors_have_their_types(served, client, http):
    assert connect(served[0], auth_token=KEY).messages.count_tokens(**ASK).input_tokens
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        connect(served[0], api_key="ke").messages.count_tokens(**ASK)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**ASK | {"model": "other"}, max_tokens=1)
    assert http.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert [model.id for model in client.models.list()] == [MODEL]


def test_a_failure_in_mid_stream_is_an_error_event(client):
    impossible = {"enum": [100, 200], "not": {"type": "integer"}}
    config = {"format": {"type": "json_schema", "schema": impossible}}
    stream = client.messages.create(**ASK, max_tokens=99, output_config=config, stream=True)
    assert next(stream).type == "message_start"
    with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
        list(stream)


def test_a_thinking_budget_is_chats():
    thinking = {"type": "enabled", "budget_tokens": 1024}
    body = MessagesBody.parse(ASK | {"max_tokens": 2000, "thinking": thinking})
    assert body.to_request().params.thinking_token_budget == 1024
