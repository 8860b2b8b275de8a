"""OpenAI's SDK against a tiny model that is made to write Inkling's blocks."""

import json

import openai
import pytest

from tests.kit import tiny
from tests.kit.live import MODEL, live_server
from tests.kit.scripted_blocks import WORDS, favour
from tests.kit.sdk import SIGHTING, connect, created_and_streamed
from tests.kit.templates import BLOCKS

QUESTION = {"role": "user", "content": "Go"}
THEN = "<|end_message|><|message_model|>"
BIRDS = '{"birds":[{"kind":"eagle","is_flying":true,"eggs":null}]}'
CALL = f'Sighting<|content_invoke_tool_json|>{{"name":"Sighting","args":{BIRDS}}}'


@pytest.fixture(scope="module")
def client(tmp_path_factory, drafter):
    model = tiny.write_llama(tmp_path_factory.mktemp("blocks"), max_position_embeddings=2048)
    WORDS.save_pretrained(model)
    with live_server(model, drafter, num_pages=1024, chat_template=BLOCKS) as (url, _):
        yield connect(url)


@pytest.fixture
def ask(client, monkeypatch):
    """The completion of a model that wants to write `written`. The grammar still decides."""

    def ask(written, **fields):
        fields = {"model": MODEL, "messages": [QUESTION]} | fields
        start = client.chat.completions.create(**fields, max_tokens=1).usage.prompt_tokens
        with monkeypatch.context() as patch:
            favour(patch, written, start)
            return created_and_streamed(client, **fields)

    return ask


def test_no_token_of_a_plain_chat_shows_a_marker(ask):
    written = f"<|content_thinking|>Hm.{THEN}<|content_text|>Hi"
    (choice,) = ask(written, extra_body={"return_tokens": True}).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Hi")
    assert "".join(token["text"] for token in choice.tokens) == "Hm.Hi"
    assert choice.finish_reason == "stop"


def test_a_turn_of_calls_that_is_sent_back_comes_whole_from_the_cache(client, ask):
    first = ask(f"<|content_thinking|>Two.\n{THEN}{CALL}{THEN}{CALL}", tools=[SIGHTING])
    reply = first.choices[0].message
    assert (first.choices[0].finish_reason, reply.content) == ("tool_calls", None)
    assert [json.loads(call.function.arguments) for call in reply.tool_calls] == [
        json.loads(BIRDS)
    ] * 2

    results = [{"role": "tool", "tool_call_id": c.id, "content": "Ok"} for c in reply.tool_calls]
    later = client.chat.completions.create(
        model=MODEL, messages=[QUESTION, reply, *results], tools=[SIGHTING], max_tokens=1
    )
    assert later.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 8


def test_the_reasoning_effort_reaches_the_template(client):
    def count(**fields):
        reply = client.chat.completions.create(
            model=MODEL, messages=[QUESTION], max_tokens=1, **fields
        )
        return reply.usage.prompt_tokens

    plain = count()
    for effort in "low", "medium", 0.0, 0.25:
        block = f"<|message_system|><|content_text|>Effort {effort}<|end_message|>"
        assert count(reasoning_effort=effort) == plain + len(WORDS.encode(block))
    for wrong in "lots", 2, True:
        with pytest.raises(openai.BadRequestError) as refused:
            count(reasoning_effort=wrong)
        assert refused.value.param == "reasoning_effort"
