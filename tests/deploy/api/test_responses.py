"""The Responses API through OpenAI's SDK, with every reply held strictly to its types."""

import json
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import openai
import pytest

from eyrie.cluster.errors import RequestError, WorkerLostError
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.api.responses.body import ResponsesBody
from eyrie.deploy.engine.outputs import OutputProcessor
from tests.deploy.api.test_blocks_served import BIRDS, CALL, THEN
from tests.deploy.api.test_openapi import EDGES
from tests.kit import tiny
from tests.kit.live import MODEL, live_server
from tests.kit.responses_sdk import connect, created_and_streamed, gist
from tests.kit.rig import message
from tests.kit.scripted_blocks import WORDS, favour
from tests.kit.sdk import SIGHTING, Sighting
from tests.kit.templates import BLOCKS

QUESTION = {"role": "user", "content": "Go"}
PHOTO = message(tiny.WIDE)["content"][0]["image_url"]["url"]
PING = {"type": "function", "name": "ping"}
PINGED = {"type": "function_call", "call_id": "c1", "name": "ping", "arguments": "{}"}
THOUGHT = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "A"}]}


def image(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def output_of(*parts):
    return {"type": "function_call_output", "call_id": "c1", "output": list(parts)}


@contextmanager
def serving(*arguments, **settings):
    with live_server(*arguments, **settings) as (url, _):
        yield connect(url)


@pytest.fixture(scope="module")
def vision(vision_model):
    with serving(vision_model) as client:
        yield client


@pytest.fixture(scope="module")
def client(tmp_path_factory, drafter):
    model = tiny.write_llama(tmp_path_factory.mktemp("blocks"), max_position_embeddings=2048)
    WORDS.save_pretrained(model)
    with serving(model, drafter, num_pages=1024, chat_template=BLOCKS) as client:
        yield client


@pytest.fixture
def will_write(client, monkeypatch):
    """Makes the model want to write `written` for these fields. The grammar still decides."""

    def will_write(written, **fields):
        fields = {"model": MODEL, "input": "Go", "temperature": 0} | fields
        with client.responses.stream(**fields | {"max_output_tokens": 1}) as stream:
            start = list(stream)[-1].response.usage.input_tokens
        favour(monkeypatch, written, start)
        return fields

    return will_write


def test_an_answer_about_an_image_is_that_of_chat_with_its_logprobs(vision):
    content = [image(PHOTO), {"type": "input_text", "text": "?"}]
    shared = {"model": MODEL, "top_logprobs": 2, "extra_body": {"seed": 3, "ignore_eos": True}}
    fields = {"instructions": "Hi", "input": [{"role": "user", "content": content}]}
    response = created_and_streamed(vision, shared | fields | {"max_output_tokens": 9})
    messages = [message("Hi", role="system"), message(tiny.WIDE, "?")]
    chat = vision.chat.completions.create(**shared, messages=messages, max_tokens=9, logprobs=True)

    (item,), (choice,) = response.output, chat.choices
    assert gist(item) == ("message", "incomplete", choice.message.content)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        chat.usage.prompt_tokens,
        9,
    )
    for ours, theirs in zip(item.content[0].logprobs, choice.logprobs.content, strict=True):
        assert (ours.bytes, len(ours.top_logprobs)) == (theirs.bytes, 2)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_reasoning_and_text_are_items_in_the_order_that_they_were_written(client, will_write):
    written = f"<|content_thinking|>Hm.{THEN}<|content_text|>a\u2028b{THEN}<|content_thinking|>So"
    response = created_and_streamed(client, will_write(written, reasoning={"effort": "low"}))
    assert list(map(gist, response.output)) == [
        ("reasoning", "completed", "Hm."),
        ("message", "completed", "a\u2028b"),
        ("reasoning", "completed", "So"),
    ]
    assert response.usage.output_tokens_details.reasoning_tokens == len("Hm.So")


def test_an_empty_answer_is_an_empty_message(client, will_write):
    response = created_and_streamed(client, will_write("<|content_text|>"))
    assert list(map(gist, response.output)) == [("message", "completed", "")]


def test_the_schema_decides_what_is_parsed(client, will_write):
    fields = will_write(f"<|content_text|>{BIRDS} and more")
    response = created_and_streamed(client, fields | {"text_format": Sighting})
    assert response.output_parsed == Sighting.model_validate_json(BIRDS)


def test_a_turn_of_calls_that_is_sent_back_comes_whole_from_the_cache(client, will_write):
    fields = will_write(f"<|content_thinking|>Two.\n{THEN}{CALL}{THEN}{CALL}", tools=[SIGHTING])
    first = created_and_streamed(client, fields)
    thought, *calls = first.output
    assert gist(thought) == ("reasoning", "completed", "Two.\n")
    assert [call.parsed_arguments for call in calls] == [Sighting.model_validate_json(BIRDS)] * 2

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Ok"} for call in calls
    ]
    history = [QUESTION, *first.output, *results]
    later = client.responses.parse(**fields | {"input": history, "max_output_tokens": 1})
    assert later.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 8


def test_a_named_function_is_called_whatever_the_model_wants(client, will_write):
    choice = {"type": "function", "name": "ping"}
    fields = will_write("<|content_text|>No", tools=[PING], tool_choice=choice)
    response = client.responses.create(**fields)
    assert (response.output[-1].name, response.tool_choice.name) == ("ping", "ping")


def test_a_stream_that_fails_closes_no_item_and_raises(client, will_write, monkeypatch):
    fields = will_write("<|content_text|>" + "Long. " * 20)

    async def fail(*_):
        raise WorkerLostError("stage 0 died")

    monkeypatch.setattr(OutputProcessor, "validate", fail)
    events = []
    with pytest.raises(openai.APIError, match="stage 0 died"):
        events.extend(client.responses.create(**fields, stream=True))
    failed = events[-1].response
    assert (failed.status, failed.error.message) == ("failed", "stage 0 died")
    assert [item.status for item in failed.output] == ["incomplete"]
    assert [event.type for event in events if event.type.endswith(".done")] == []
    with pytest.raises(openai.InternalServerError, match="stage 0 died"):
        client.responses.create(**fields)


def test_items_make_the_conversation_that_chat_would():
    said = {"type": "message", "role": "assistant", "id": "msg_1", "status": "completed"}
    items = [
        QUESTION,
        THOUGHT,
        said | {"content": [{"type": "output_text", "text": "B", "annotations": []}]},
        PINGED,
        PINGED | {"call_id": "c2"},
        output_of({"type": "input_text", "text": "C"}),
        {"type": "function_call_output", "call_id": "c2", "output": ""},
        {"role": "assistant", "content": "D"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "E"}]},
        {"role": "assistant", "content": "F"},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
        QUESTION,
    ]
    calls = [{"id": call_id, "function": {"name": "ping"}} for call_id in ("c1", "c2")]
    messages = [
        {"role": "system", "content": "Hi"},
        QUESTION,
        {"role": "assistant", "reasoning": "A", "content": "B", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "C"},
        {"role": "tool", "tool_call_id": "c2", "content": ""},
        {"role": "assistant", "content": "D"},
        {"role": "assistant", "reasoning": "E", "content": "F"},
        QUESTION,
    ]
    shared = {"parallel_tool_calls": False, "top_k": 3, "cache_salt": "s"}
    ours = {"instructions": "Hi", "input": items, "tools": [PING], "reasoning": {"effort": "low"}}
    chat = {"messages": messages, "tools": [{"function": {"name": "ping"}}]}
    expected = ChatBody.parse(shared | chat | {"reasoning_effort": "low"}).to_request()
    actual = ResponsesBody.parse(shared | ours).to_request()
    assert actual == expected


def test_an_image_in_a_functions_output_reaches_the_model(vision):
    def count(*parts):
        items = [QUESTION, PINGED, output_of(*parts)]
        return vision.responses.create(input=items, max_output_tokens=1).usage.input_tokens

    text = {"type": "input_text", "text": "Ok"}
    assert count(text, image(PHOTO)) >= count(text) + 12  # three tiles of four rows


def test_what_frameworks_send_by_default_is_taken(vision):
    response = vision.responses.create(
        input="Hi",
        max_output_tokens=1,
        include=["reasoning.encrypted_content"],
        tools=[],
        tool_choice="auto",
        store=True,
        background=False,
        previous_response_id=None,
        truncation="disabled",
        prompt_cache_key="k",
        metadata={"a": "b"},
        reasoning={"summary": "auto"},
        text={"format": {"type": "text"}, "verbosity": "medium"},
        extra_body={"client_metadata": {}, "stream_options": {"include_obfuscation": False}},
    )
    assert (response.metadata, response.store) == ({"a": "b"}, False)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "in full in input"),
        ({"conversation": {"id": "c"}}, "conversation", "in full in input"),
        ({"background": True}, "background", "or stream it"),
        ({"prompt": {"id": "p"}}, "prompt", "instructions"),
        ({"truncation": "auto"}, "truncation", "shorten input"),
        ({"input": [QUESTION, {"type": "item_reference", "id": "a"}]}, "input.1", "in full"),
        ({"input": [{"id": "msg_1"}]}, "input.0", "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input.0", "'web_search_call'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id", "required"),
        ({"input": [{"type": "reasoning"}]}, "input", "nothing that a model can read"),
        ({"input": [QUESTION] * 10_001}, "input", "10,000 parts"),
        ({"input": [output_of({"type": "input_file"})]}, "input.0.output", "'input_file'"),
        ({"input": [THOUGHT, PINGED, output_of(image("x"))]}, "input.2.output.0", "image 1"),
        (
            {"instructions": "Hi", "input": [{"role": "user", "content": [image("x")]}]},
            "input.0.content.0",
            "image 1",
        ),
        ({"tools": [PING, {"type": "file_search"}]}, "tools.1", "'file_search'"),
        ({"tools": [SIGHTING]}, "tools.0", "move the keys"),
        ({"tools": [PING, PING]}, "tools", "same name"),
        ({"tool_choice": PING}, "tool_choice", "not among the tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "'allowed_tools'"),
        ({"tools": [PING], "top_logprobs": 1}, "top_logprobs", "no place for logprobs"),
        ({"reasoning": {"effort": "low"}}, "reasoning.effort", "reasoning.effort is not"),
        ({"reasoning": {"effort": "lots"}}, "reasoning.effort", "reasoning.effort: "),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "'medium'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "field schema"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "bird"}}}},
            "text.format",
            "in text.format",
        ),
        ({"max_tokens": 5}, "max_tokens", "use max_output_tokens"),
        ({"messages": [QUESTION]}, "messages", "use input"),
        ({"n": 2}, "n", "1"),
        ({"instruction": "Hi"}, "instruction", "did you mean 'instructions'"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(vision, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refused:
        vision.responses.create(input="Hi", max_output_tokens=1, stream=True, extra_body=fields)
    assert refused.value.param == param
    assert words in refused.value.body["message"]


def test_an_odd_value_anywhere_is_taken_or_refused():
    good = {"input": [PINGED], "tools": [PING]}
    for value in [*EDGES, None, [[]], [{"type": [1]}], {"type": [1]}, {"effort": []}]:
        changes = [{name: value} for name in ResponsesBody.model_fields]
        for item in QUESTION, THOUGHT, PINGED, output_of():
            changes += ({"input": [item | {key: value}]} for key in item)
        for change in changes:
            with suppress(RequestError):
                body = ResponsesBody.parse(json.dumps(good | change).encode())
                msgspec.json.encode(body.echo())
                assert body.to_request().prompt.messages


def test_the_manual_names_every_field():
    manual = (Path(__file__).parents[3] / "docs/responses.md").read_text()
    assert [name for name in ResponsesBody.model_fields if f"`{name}" not in manual] == []


def test_codexs_tools_are_called_by_their_own_names_and_read_back(client, will_write):
    patch = {"type": "custom", "name": "patch", "format": {"type": "text"}}
    group = {"type": "namespace", "name": "net__", "description": "Net", "tools": [PING]}
    calls = [
        f"{name}<|content_invoke_tool_json|>" + json.dumps({"name": name, "args": arguments})
        for name, arguments in [("patch", {"input": '+ "a"\n'}), ("net__ping", {})]
    ]
    fields = will_write(THEN.join(calls), tools=[patch, group, {"type": "web_search"}])
    response = created_and_streamed(client, fields)
    patched, pinged = response.output
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "patch", '+ "a"\n')
    assert (pinged.type, pinged.name, pinged.namespace) == ("function_call", "ping", "net__")
    assert [tool.type for tool in response.tools] == ["custom", "namespace"]

    done = {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "Done"}
    history = [QUESTION, patched.model_dump(), pinged.model_dump(), done]
    _, turn, result = ResponsesBody.parse({"input": history}).to_request().prompt.messages
    assert [(call.name, call.arguments) for call in turn.tool_calls] == [
        ("patch", {"input": '+ "a"\n'}),
        ("net__ping", "{}"),
    ]
    assert (result.role, result.parts) == ("tool", ["Done"])


def test_reasoning_ends_when_its_budget_is_spent(client, will_write):
    written = f"<|content_thinking|>abcdef{THEN}<|content_text|>Yes"
    for budget, thought in (3, "abc"), (6, "abcdef"), (7, "abcdef"):
        fields = will_write(written, extra_body={"thinking_token_budget": budget})
        assert gist(client.responses.create(**fields).output[0])[2] == thought
