"""OpenAI's SDK against a live server with a tiny model and a drafter."""

import json

import openai
import pytest
from openai.types import Completion, Model

from eyrie.actors import sampler
from tests.kit import tiny
from tests.kit.live import MODEL, live_server
from tests.kit.output_formats import spell_calls
from tests.kit.rig import message
from tests.kit.sdk import SIGHTING, Sighting, connect, created_and_streamed

ASK = {"model": MODEL, "messages": [message(tiny.WIDE, "What is there?")], "seed": 2}
# Noise would otherwise fill the context with blanks, or never close a string.
TERSE = {"logit_bias": dict.fromkeys(map(str, tiny.tokenizer().encode(" \n\t\r")), -100)}
PING = {"type": "function", "function": {"name": "ping"}}


@pytest.fixture(scope="module")
def client(tmp_path_factory, drafter):
    model = tiny.write_idefics3(tmp_path_factory.mktemp("roomy"))
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2048  # a tool takes a token for each byte
    (model / "config.json").write_text(json.dumps(config))
    with live_server(model, drafter, [4], num_pages=2048) as (url, _):
        yield connect(url)


def final(client, **fields):
    with client.chat.completions.stream(**fields) as stream:
        list(stream)
        return stream.current_completion_snapshot


def test_every_choice_streams_as_it_is_created_with_its_logprobs(client):
    fields = ASK | {"n": 3, "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 20}
    fields |= {"presence_penalty": 1, "extra_body": {"ignore_eos": True, "min_p": 0.01}}
    whole, joined = client.chat.completions.create(**fields), final(client, **fields)
    assert whole.usage.completion_tokens == 60
    assert len({choice.message.content for choice in whole.choices}) == 3
    for created, streamed in zip(whole.choices, joined.choices, strict=True):
        assert (created.index, created.finish_reason) == (streamed.index, "length")
        assert created.message.content == streamed.message.content
        entries = created.logprobs.content
        assert [e.bytes for e in entries] == [e.bytes for e in streamed.logprobs.content]
        assert [len(entry.top_logprobs) for entry in entries] == [2] * 20
        assert all(entry.logprob <= entry.top_logprobs[0].logprob < 0 for entry in entries)


def test_the_bytes_of_logprobs_join_to_characters_that_tokens_split(client):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "鷲🦅"}}}
    (choice,) = client.chat.completions.create(**ASK, response_format=form, logprobs=True).choices
    *entries, end = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert json.loads(choice.message.content) == "鷲🦅"
    assert (end.token, entries[1].token) == ("<end_of_utterance>", "\\xe9")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, about this route
def test_completions_take_several_prompts_and_give_their_own_form_of_logprobs(client):
    fields = {"model": MODEL, "n": 2, "seed": 1, "logprobs": 1, "max_tokens": 6}
    fields["logit_bias"] = {str(token): 100 for token in tiny.tokenizer().encode("abc")}
    raw = client.completions.with_raw_response.create(prompt=["x", "yz"], **fields)
    whole = Completion.model_validate_json(raw.text, strict=True)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 24)
    apart = [client.completions.create(prompt=prompt, **fields) for prompt in ("x", "yz")]
    assert [c.text for c in whole.choices] == [c.text for own in apart for c in own.choices]
    chunks = client.completions.create(prompt=["x", "yz"], stream=True, **fields)
    pieces = [chunk.choices[0] for chunk in chunks]
    for choice in whole.choices:
        logprobs, own = choice.logprobs, [piece for piece in pieces if piece.index == choice.index]
        assert "".join(logprobs.tokens) == choice.text == "".join(piece.text for piece in own)
        assert [at for piece in own for at in piece.logprobs.text_offset] == list(range(6))
        tops = zip(logprobs.top_logprobs, logprobs.tokens, strict=True)
        assert [top[token] for top, token in tops] == logprobs.token_logprobs


def test_parse_gives_the_callers_own_type(client):
    completion = created_and_streamed(client, **ASK, **TERSE, n=2, response_format=Sighting)
    assert [type(choice.message.parsed) for choice in completion.choices] == [Sighting] * 2


def test_json_mode_gives_an_object(client):
    closing = {str(token): 8 for token in tiny.tokenizer().encode('"}]')}
    form = {"type": "json_object"}
    reply = client.chat.completions.create(**ASK, response_format=form, logit_bias=closing)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Sighting"}}], ids=type
)
def test_a_call_that_is_demanded_is_made_and_can_be_answered(client, choice):
    fields = ASK | TERSE | {"tools": [SIGHTING], "parallel_tool_calls": False}
    (first,) = created_and_streamed(client, **fields, tool_choice=choice).choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Sighting)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Noted"}
    fields["messages"] = [*fields["messages"], first.message, result]
    later = client.chat.completions.create(**fields, tool_choice="none", max_tokens=3)
    assert later.choices[0].message.tool_calls is None


BIRDS = '{"birds": [{"kind": "eagle", "is_flying": true, "eggs": null}]}'
CALLS = [("Sighting", json.loads(BIRDS)), ("ping", {})]
SCRIPTS = {
    "hermes": f'<tool_call>\n{{"name": "Sighting", "arguments": {BIRDS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
    "qwen3_coder": spell_calls("qwen_xml", CALLS),
    "gemma4": spell_calls("gemma4", CALLS),
    "llama3_json": f'<|python_tag|>{{"name": "Sighting", "parameters": {BIRDS}}}; '
    '{"name": "ping", "parameters": {}}',
    "mistral": f'[TOOL_CALLS][{{"name": "Sighting", "arguments": {BIRDS}}}, '
    '{"name": "ping", "arguments": {}}]',
}


@pytest.mark.parametrize("parser", SCRIPTS)
def test_a_model_that_reasons_and_then_calls_two_tools(tmp_path, drafter, monkeypatch, parser):
    model = tiny.write_llama(tmp_path, max_position_embeddings=2048)
    special = ["[TOOL_CALLS]", "<|python_tag|>", "<|tool_call>", "<tool_call|>", '<|"|>']
    words = tiny.tokenizer([*tiny.SPECIAL_TOKENS, *(t for t in special if t in SCRIPTS[parser])])
    words.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    words.chat_template = "{# <think></think> #}{{ tools | tojson }}" + tiny.TEMPLATE
    words.save_pretrained(model)
    script = [*words.encode(f"<think>\nTwo jobs.\n</think>\n\n{SCRIPTS[parser]}"), tiny.EOS]
    ask = {"model": MODEL, "messages": [message("Go")], "tools": [SIGHTING, PING]}
    apply_params = sampler.apply_logits_params

    def favour_the_script(logits, seqs, device_config):
        """As a bias, so that the grammar still has the last word."""
        places = (at - start for seq in seqs for at in seq.sampled_positions)
        for line, at in zip(logits, places, strict=True):
            line[script[min(at, len(script) - 1)]] += 1000
        return apply_params(logits, seqs, device_config)

    with live_server(model, drafter, num_pages=1024, tool_call_parser=parser) as (url, _):
        create = connect(url).chat.completions.create
        start = create(**ask, max_tokens=1).usage.prompt_tokens
        monkeypatch.setattr(sampler, "apply_logits_params", favour_the_script)
        for choice in create(**ask).choices[0], final(connect(url), **ask).choices[0]:
            reply = choice.message
            assert (choice.finish_reason, reply.content or None) == ("tool_calls", None)
            assert reply.reasoning_content == reply.reasoning == "Two jobs."
            calls = [(c.function.name, json.loads(c.function.arguments)) for c in reply.tool_calls]
            assert calls == CALLS
            assert len({call.id for call in reply.tool_calls}) == 2


def test_models_and_errors_come_as_the_sdks_types(client):
    raw = client.models.with_raw_response.retrieve(MODEL)
    assert [Model.model_validate_json(raw.text, strict=True)] == list(client.models.list())
    with pytest.raises(openai.NotFoundError) as missing:
        client.models.retrieve("other/model")
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(**ASK, reasoning_effort="high", stream=True)
    assert refused.value.param == "reasoning_effort"
