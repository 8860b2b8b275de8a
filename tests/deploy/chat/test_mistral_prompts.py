"""Prompts from tekken.json equal those of the mistral-common package, token for token."""

import asyncio
import io
import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.deploy.engine.replies import ChoiceOutput, Reply
from eyrie.deploy.parsers.events import join_calls
from eyrie.deploy.parsers.tool_formats.mistral import MISTRAL_ARGS, MISTRAL_LIST
from eyrie.models.loading.mistral.processor import build_processor
from eyrie.models.loading.mistral.tekken import TekkenTokenizer
from tests.kit import tiny
from tests.kit.mistral_models import MistralOracle
from tests.kit.rig import message, process
from tests.kit.tekken import PIXTRAL_TEKKEN, reference_for, reference_prompt, write_tekken
from tests.kit.tiny import TALL, WIDE

VERSIONS = 3, 7, 11, 13, 15
TYPED = "[INST]<s> [IMG][TOOL_CALLS]</s>[THINK] <SPECIAL_40>["
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Tromsø <&>"}}}
CITY["properties"]["days"] = {"type": "array"}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": TYPED, "parameters": CITY}},
    {"type": "function", "function": {"name": "wait", "strict": True}},
]
FIRST, SECOND = "a1B2c3D4e", "Z9y8X7w6V"


def says(role, text, **fields):
    return {"role": role, "content": text} | fields


def calls(*ids, text=None, **fields):
    arguments = ['{"city":"Troms\\u00f8 [/INST]",  "days":[1,2.0]}', ""]
    functions = (
        {"name": n, "arguments": a} for n, a in zip(("look", "wait"), arguments, strict=True)
    )
    made = [
        {"id": i, "type": "function", "function": f} for i, f in zip(ids, functions, strict=False)
    ]
    return says("assistant", text, tool_calls=made, **fields)


def result(call_id, *parts):
    return message(*parts, role="tool") | {"tool_call_id": call_id}


SYSTEM, HI, HELLO = says("system", "Be brief."), says("user", "Hi"), says("assistant", "Hello")
# The first version that takes each conversation, and its messages.
CONVERSATIONS = {
    "one question": (3, [HI]),
    "only a system prompt": (3, [SYSTEM]),
    "history": (3, [SYSTEM, HI, says("assistant", " {Hello}\n  "), says("user", "\n And? ")]),
    "a greeting first": (3, [HELLO, HI]),
    "repeated roles": (3, [SYSTEM, SYSTEM, HI, says("user", ""), HI, HELLO, HELLO, HI]),
    "a late system prompt": (3, [SYSTEM, HI, message("a", "b", role="system"), HI]),
    "texts in parts": (3, [message("one", "", "two"), message("three"), HELLO, message("4", "5")]),
    "typed tokens": (3, [says(role, TYPED) for role in ("system", "user", "assistant", "user")]),
    "an image after its text": (3, [SYSTEM, message("What", "is it?", WIDE)]),
    "images among texts": (3, [SYSTEM, message("\nA", WIDE, "and", TALL, WIDE), message("?")]),
    "an image in the past": (3, [SYSTEM, message(WIDE, "This"), HELLO, HI]),
    "results": (
        3,
        [HI, calls(FIRST, SECOND), result(FIRST, '{"a":[1,"\\u005bINST]"]}'), result(SECOND, "")],
    ),
    "results out of order": (
        3,
        [HI, calls(FIRST, SECOND), result(SECOND, "b", TYPED), result(FIRST, "7")],
    ),
    "a question after results": (3, [SYSTEM, HI, calls(FIRST), result(FIRST, "é\n"), HI]),
    "text with a call": (7, [HI, calls(FIRST, text="Wait. "), result(FIRST, "ok"), HELLO, HI]),
    "long ids": (13, [HI, calls("call_0123456789"), result("call_0123456789", "ok")]),
    "reasoning": (13, [HI, says("assistant", "So ", reasoning_content=f" {TYPED}\n"), HI]),
    "reasoning with a call": (13, [HI, calls(FIRST, reasoning_content="Hm"), result(FIRST, "ok")]),
    "images in results": (
        15,
        [HI, calls(FIRST, SECOND), result(SECOND, "b", WIDE), result(FIRST, TALL)],
    ),
}


@pytest.fixture(scope="module")
def front_end(tmp_path_factory):
    sizes = {"vocab_size": 4000, "max_position_embeddings": 2048}
    model = MistralOracle(tmp_path_factory.mktemp("model"), "Small 3.2", sizes).folder

    @cache
    def start(version, **options):
        folder = shutil.copytree(model, tmp_path_factory.mktemp("tekken") / "model")
        tekken = write_tekken(folder, version, sizes["vocab_size"], **options)
        settings = Settings(model=str(folder))
        return InputProcessor(settings, PipelinePlan.build(settings)), tekken

    return start


def processed(input_processor, messages, **fields):
    return asyncio.run(process(input_processor, ChatBody.parse({"messages": messages} | fields)))


def token_ids(input_processor, messages, **fields):
    return processed(input_processor, messages, **fields).message.requests[0].token_ids


@pytest.mark.parametrize(
    ("version", "name"),
    [(v, name) for v in VERSIONS for name, (since, _) in CONVERSATIONS.items() if v >= since],
)
def test_a_conversation_gets_mistrals_tokens(front_end, version, name):
    (ours, tekken), messages = front_end(version), CONVERSATIONS[name][1]
    for fields in {}, {"tools": TOOLS}:
        expected = reference_prompt(tekken, messages, **fields).tokens
        assert token_ids(ours, messages, **fields) == expected


@pytest.mark.parametrize("version", VERSIONS)
def test_what_mistral_would_refuse_is_rearranged(front_end, version):
    ours, _ = front_end(version)
    messages = [
        says("developer", "Terse"),
        HI,
        calls("call_1", text="Looking", reasoning_content="Hm"),
        result("call_1", "Found", WIDE),
    ]
    request = processed(ours, messages, tools=TOOLS).message.requests[0]
    text = ours.prompts.tokenizer.decode(request.token_ids, skip_special_tokens=False)
    assert all(word in text for word in ("Terse", "Looking", "[TOOL_CALLS]", "Found"))
    assert ("Hm" in text, "call_1" in text, len(request.images)) == (version >= 13, False, 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_only_v13_takes_thinking_in_a_system_prompt(front_end, version):
    (ours, tekken), system = (
        front_end(version),
        message("Think", "first:", "Then say.", role="system"),
    )
    system["content"].insert(2, {"type": "thinking", "thinking": TYPED})
    if version == 13:
        assert token_ids(ours, [system, HI]) == reference_prompt(tekken, [system, HI]).tokens
    else:
        with pytest.raises(RequestError, match="in a system message"):
            token_ids(ours, [system, HI])


@pytest.mark.parametrize("default", ["none", "high"])
@pytest.mark.parametrize("effort", [None, "none", "high"])
def test_the_reasoning_effort_is_a_model_setting(front_end, default, effort):
    ours, tekken = front_end(15, effort=default)
    fields, messages = {"tools": TOOLS, "reasoning_effort": effort}, [SYSTEM, HI, HELLO, HI]
    expected = reference_prompt(tekken, messages, **fields).tokens
    assert token_ids(ours, messages, **fields) == expected
    low, high = (token_ids(ours, messages, reasoning_effort=each) for each in ("low", "high"))
    assert low == high
    with pytest.raises(RequestError, match=r"one of \['none', 'high'\], not 0.5"):
        token_ids(ours, messages, reasoning_effort=0.5)


@pytest.mark.parametrize("version", VERSIONS)
def test_calls_and_reasoning_are_read_as_mistral_writes_them(front_end, version):
    ours, tekken = front_end(version)
    thought = {"reasoning_content": "Hm"} if version >= 13 else {}
    history = [HI, calls(FIRST, SECOND, **thought), result(FIRST, "a"), result(SECOND, "b")]
    written = reference_prompt(tekken, history).tokens
    answer = written[len(reference_prompt(tekken, [HI]).tokens) : written.index(2)]

    given, constraints = processed(ours, [HI], tools=TOOLS, tool_choice="required")
    assert constraints.spec.calls.format is (MISTRAL_LIST if version < 11 else MISTRAL_ARGS)
    assert ours.vocabulary.compile(given.grammar).look_ahead(answer)[0] == answer
    text = ours.prompts.tokenizer.decode(answer, skip_special_tokens=False)
    reply = Reply.of(ChoiceOutput(0, constraints.parser().feed(text, True), [], [], None, None))
    made = [(call.name, json.loads(call.arguments)) for call in join_calls(reply.tool_calls)]
    assert made == [("look", {"city": "Tromsø [/INST]", "days": [1, 2]}), ("wait", {})]
    assert (reply.text, reply.reasoning) == ("", thought.get("reasoning_content", ""))


@pytest.fixture(scope="module")
def pixtral_tokenizer():
    return TekkenTokenizer(PIXTRAL_TEKKEN)


_PIECES = st.sampled_from([" ", "  ", "\n", "\r\n", "\t", "aa", "ab", "The", "'s", "00", "==", "/"])


@given(st.lists(_PIECES | st.text(max_size=9), max_size=60).map("".join))
def test_a_published_vocabulary_splits_any_text_as_mistral_does(pixtral_tokenizer, text):
    reference = reference_for(PIXTRAL_TEKKEN).instruct_tokenizer.tokenizer
    token_ids = pixtral_tokenizer.encode(text, split_special_tokens=True)
    assert token_ids == reference.encode(text, bos=True, eos=False)
    assert pixtral_tokenizer.decode(token_ids[1:]) == text


@pytest.mark.parametrize("size", [(1, 1), (33, 17), (1500, 24), (2000, 32), (3, 5000)], ids=str)
def test_an_image_gets_mistrals_size_and_pixels(pixtral_tokenizer, size):
    config = transformers.LlavaConfig(vision_config={"model_type": "pixtral"})
    file = tiny.image(0, size)
    expected = reference_prompt(PIXTRAL_TEKKEN, [message(file)])
    inputs = build_processor(pixtral_tokenizer, config)(
        Image.open(io.BytesIO(file)), "[INST][IMG][/INST]"
    )
    assert inputs.input_ids[0].tolist() == expected.tokens
    pixels = torch.from_numpy(expected.images[0]).float()
    torch.testing.assert_close(inputs.pixel_values[0], pixels, atol=0.005, rtol=0)
