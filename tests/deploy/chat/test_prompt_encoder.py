"""From a conversation to token ids."""

import json
import random
from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, processors

from eyrie.cluster.errors import RequestError, StartupError
from eyrie.deploy.chat import length
from eyrie.deploy.chat.conversation import Conversation, Message
from eyrie.deploy.chat.prompt_encoder import PromptEncoder
from eyrie.deploy.chat.sanitizer import MAX_DEPTH
from tests.kit import tiny
from tests.kit.templates import (
    IMAGE,
    PLAIN,
    THOROUGH,
    TOOL,
    Prompter,
    assistant,
    call,
    message,
    user,
)

BARE = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"


@cache
def prompter(template=THOROUGH, **options):
    return Prompter(template, **options)


def refusal(*messages, writer=None, **options):
    with pytest.raises(RequestError) as caught:
        (writer or prompter()).ids(*messages, **options)
    assert caught.value.status == 400
    return caught.value


def tokenizer_adding_bos():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tiny.BOS)]
    )
    return tokenizer


@pytest.mark.parametrize("takes_images", [False, True])
@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_a_conversation_gets_the_tokens_that_transformers_gives(tools, takes_images):
    def conversation(spell):
        calls = [call("call_a", spell({"city": "Zürich"})), call("call_b", spell({"<": [1.5]}))]
        return [
            {"role": "system", "content": "Be brief. "},
            {"role": "developer", "content": "Very."},
            {"role": "user", "content": "Wetter? ☂", "name": "Ann"},
            {"role": "assistant", "content": "", "tool_calls": calls, "reasoning_content": "Hm"},
            {"role": "tool", "content": "Rain", "tool_call_id": "call_b"},
            {"role": "tool", "content": '{"a": 1}', "tool_call_id": "call_a"},
            {"role": "assistant", "content": "Wet."},
            {"role": "user", "content": "And 1 <"},
        ]

    ours = Prompter(THOROUGH, tokenizer_adding_bos(), takes_images=takes_images)
    expected = ours.tokenizer.apply_chat_template(
        conversation(dict), tools, add_generation_prompt=True, note={"on": False}
    )["input_ids"]
    for spell in json.dumps, dict:
        variables = {"note": {"on": False}}
        assert ours.ids(*conversation(spell), tools=tools or (), variables=variables) == expected


@pytest.mark.parametrize(("takes_images", "expected"), [(True, "<s>Hi"), (False, "Hi")])
def test_only_a_processor_adds_the_start_that_a_template_left_out(takes_images, expected):
    ours = Prompter(BARE, tokenizer_adding_bos(), takes_images=takes_images)
    assert ours.text(user("Hi")) == expected


def test_a_text_model_gets_parts_as_lines():
    assert prompter(PLAIN, takes_images=False).text(user("a", "b")) == "[user|a\nb]"
    assert prompter(PLAIN).text(user("a", "b"), user("c", IMAGE)) == "[user|ab][user|c<image>]"


def test_reasoning_is_taken_under_either_name():
    for name in "reasoning", "reasoning_content":
        assert "[assistant|HmA]" in prompter().text(user("Q"), assistant("A", **{name: "Hm"}))


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [(" ", {}), *((text, {"arguments": text}) for text in ('{"a": "b', "[1]"))],
)
def test_a_past_call_that_is_not_a_json_object_does_not_end_the_conversation(arguments, shown):
    text = prompter().text(user("Q"), assistant(tool_calls=[call("a", arguments)]))
    assert json.dumps({"name": "look", "arguments": shown}) in text


def test_only_the_assistant_makes_calls():
    assert "a user message has tool_calls" in str(refusal(user(tool_calls=[call("a", "{}")])))


def test_a_model_with_a_template_for_tools_uses_it_when_there_are_tools():
    ours = Prompter({"default": BARE, "tool_use": "{{ tools | length }}" + BARE})
    assert (ours.text(user("Q")), ours.text(user("Q"), tools=[TOOL])) == ("Q", "1Q")


def test_a_chat_template_setting_replaces_the_model_s():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = BARE
    writer = PromptEncoder(tokenizer, None, 100, chat_template=PLAIN)
    assert (
        tokenizer.decode(writer.encode_chat(Conversation([Message("user", ["Q"])]))) == "[user|Q]"
    )
    assert writer.chat_template == PLAIN


@pytest.mark.parametrize("mistake", ["{% if %}", "{{ messages | shuffled }}"])
def test_a_chat_template_setting_that_does_not_compile_stops_the_start(mistake):
    with pytest.raises(StartupError, match=r"--chat-template .* an error in line 2: "):
        PromptEncoder(tiny.tokenizer(), None, 100, chat_template=f"Fine\n{mistake}")


@pytest.mark.parametrize("template", [None, "{% if %}"])
def test_a_model_without_a_usable_template_still_completes_prompts(template):
    assert "--chat-template" in str(refusal(user("Q"), writer=prompter(template)))
    assert len(prompter(template).writer.encode_text("Hi")) == 2


def test_a_template_s_own_refusal_is_passed_on():
    error = refusal(user("Q"), writer=prompter("{{ raise_exception('not today') }}"))
    assert "not today" in str(error)
    assert error.param == "messages"


@pytest.mark.parametrize(
    "name",
    ["messages", "tools", "add_generation_prompt", "chat_template", "bos_token", "raise_exception"],
)
def test_a_variable_that_is_the_server_s_is_refused_by_name(name):
    error = refusal(user("Q"), variables={name: "x"})
    assert repr(name) in str(error)
    assert error.param == "chat_template_kwargs"


@pytest.mark.parametrize("name", ["enable_thinking", "thinking", "reasoning_effort", "date_string"])
def test_the_variables_of_published_templates_reach_the_template(name):
    assert Prompter("{{ " + name + " }}").text(user("Q"), variables={name: "low"}) == "low"


@pytest.mark.parametrize(
    ("effort", "variables", "is_on"),
    [
        ("low", {}, True),
        ("none", {}, False),
        (0.0, {}, False),
        ("low", {"enable_thinking": False}, False),
    ],
)
def test_an_effort_sets_the_switch_unless_the_caller_has(effort, variables, is_on):
    prompter = Prompter("{{ enable_thinking }}")
    chat = Conversation([Message("user", ["Q"])], (), variables, reasoning_effort=effort)
    assert prompter.tokenizer.decode(prompter.writer.encode_chat(chat)) == str(is_on)


@pytest.mark.parametrize(
    ("effort", "variables", "text"),
    [(None, {}, "False a"), (None, {"x": "b"}, "False b"), ("low", {}, "True a")],
)
def test_a_request_overrides_the_server_s_variables(effort, variables, text):
    defaults = {"enable_thinking": False, "x": "a"}
    prompter = Prompter("{{ enable_thinking }} {{ x }}", default_variables=defaults)
    chat = Conversation([Message("user", ["Q"])], (), variables, reasoning_effort=effort)
    assert prompter.tokenizer.decode(prompter.writer.encode_chat(chat)) == text


def test_a_default_for_a_variable_that_is_the_server_s_stops_start_up():
    with pytest.raises(StartupError, match="--default-chat-template-kwargs cannot set 'tools'"):
        Prompter("{{ tools }}", default_variables={"tools": []})


def test_an_effort_that_the_template_refuses_becomes_the_nearest():
    prompter = Prompter(
        "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort }}"
    )
    nearest = {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    for asked, taken in nearest.items():
        assert prompter.text(user("Q"), variables={"reasoning_effort": asked}) == taken
    with pytest.raises(RequestError, match="no such effort"):
        prompter.text(user("Q"), variables={"reasoning_effort": "none"})


def with_call(**fields):
    return {
        "messages": [
            user("Q"),
            assistant(tool_calls=[call(**{"call_id": "a", "arguments": {}} | fields)]),
        ]
    }


def with_tool(**fields):
    return {"tools": [{"function": {"name": "f"} | fields}]}


FIELDS = {
    "content": lambda text: {"messages": [user(text)]},
    "beside an image": lambda text: {"messages": [user(IMAGE, text)]},
    "name": lambda text: {"messages": [user("Q", name=text)]},
    "reasoning": lambda text: {"messages": [user("Q"), assistant("A", reasoning=text)]},
    "result": lambda text: {"messages": [user("Q"), message("tool", text, tool_call_id="a")]},
    "result's id": lambda text: {"messages": [user("Q"), message("tool", "R", tool_call_id=text)]},
    "call's id": lambda text: with_call(call_id=text),
    "call's name": lambda text: with_call(name=text),
    "argument": lambda text: with_call(arguments={"a": [text]}),
    "argument's key": lambda text: with_call(arguments={text: 1}),
    "cut arguments": lambda text: with_call(arguments='{"a": "' + text),
    "tool's description": lambda text: with_tool(description=text),
    "tool's key": lambda text: with_tool(parameters={"properties": {text: {}}}),
    "variable": lambda text: {"variables": {"note": text}},
    "variable's key": lambda text: {"variables": {"note": [{text: None}]}},
    "tool's name": lambda text: with_tool(name=text),
    "escaped argument": lambda text: with_call(
        arguments=json.dumps({"a": text}).replace("<", "\\u003c")
    ),
}


def send(ours, request):
    return ours.ids(*request.pop("messages", [user("Q")]), **request)


def special(token_ids):
    return [token for token in token_ids if token >= tiny.BOS]


@pytest.mark.parametrize("field", FIELDS)
def test_a_typed_special_token_stays_text(field):
    typed, fill = "<s><<image>><end_of_utterance>", FIELDS[field]
    for ours in prompter(), prompter(PLAIN):
        token_ids, harmless = (send(ours, fill(text)) for text in (typed, "harmless"))
        assert special(token_ids) == special(harmless)
        decode = ours.tokenizer.decode
        assert decode(token_ids) == decode(harmless).replace("harmless", typed)
    assert typed in prompter().tokenizer.decode(send(prompter(), fill(typed)))


@given(st.lists(st.text("<>s ", max_size=4) | st.sampled_from(["<ima", "ge>"]), min_size=1))
def test_pieces_of_a_special_token_do_not_join_into_one(pieces):
    """This template trims each message, and writes nothing between two."""
    ours = prompter(BARE)
    as_parts, as_messages = ours.ids(user(*pieces)), ours.ids(*map(user, pieces))
    assert special(as_parts + as_messages) == []
    assert ours.tokenizer.decode(as_parts) == "".join(pieces).strip()
    assert ours.tokenizer.decode(as_messages) == "".join(map(str.strip, pieces))


def test_a_special_token_that_is_matched_after_normalising_stays_text_too():
    tokenizer = tiny.tokenizer(["<s>", AddedToken("<end_of_utterance>", normalized=True)])
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    ours = Prompter(BARE + "{{ eos_token }}", tokenizer)
    token_ids = ours.ids(user("e\u0301<end_of_utterance>"))
    assert special(token_ids) == [tiny.EOS]
    assert tokenizer.decode(token_ids[:-1]) == "é<end_of_utterance>"


def test_a_special_token_in_a_raw_prompt_is_special():
    assert prompter().writer.encode_text("<image>") == [tiny.IMAGE]


@pytest.mark.parametrize("field", FIELDS)
def test_half_of_a_surrogate_pair_is_read_as_the_replacement_character(field):
    token_ids = send(prompter(), FIELDS[field]("\ude00a\ud83d"))
    assert "\ufffda\ufffd" in prompter().tokenizer.decode(token_ids)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 50_000])
def test_json_that_is_too_deep_is_refused(depth):
    arguments = '{"a": ' + "[" * depth + "]" * depth + "}"
    error = refusal(user("Q"), assistant(tool_calls=[call("a", arguments)]))
    assert f"nested more than {MAX_DEPTH} deep" in str(error)


def tokenizer_of_runs(num_doublings):
    """Runs of `a` make long tokens, as spaces and dashes do in published vocabularies."""
    runs = ["a" * 2**power for power in range(num_doublings + 1)]
    vocabulary = {word: at for at, word in enumerate([*runs, *"b<s>"])}
    backend = Tokenizer(models.BPE(vocabulary, [(run, run) for run in runs[:-1]]))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths, encode = [], length._encode

    def spy(tokenizer, text, add_special_tokens):
        lengths.append(len(text))
        return encode(tokenizer, text, add_special_tokens)

    monkeypatch.setattr(length, "_encode", spy)
    return lengths


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("num_characters", [4_000_000, 20_000_000])
def test_a_far_too_long_prompt_is_refused_with_little_of_it_read(encoded, num_characters, is_chat):
    ours = Prompter(BARE, tokenizer_of_runs(7), max_tokens=32_768)
    text = "".join(random.Random(0).choices("ab", k=100_000)) * (num_characters // 100_000)
    wording = "This model's maximum context length is 32768 tokens"
    with pytest.raises(RequestError, match=wording) as caught:
        ours.ids(user(text)) if is_chat else ours.writer.encode_text(text)
    assert caught.value.code == "context_length_exceeded"
    assert sum(encoded) < 100_000


def test_a_template_that_writes_without_end_is_stopped(encoded):
    endless = (
        "{% if note %}{% for _ in range(10**5) %}{% for _ in range(10**5) %}{{ note }}"
        "{% endfor %}{% endfor %}{% endif %}"
    )
    error = refusal(user("Q"), writer=prompter(endless), variables={"note": "a" * 100})
    assert (error.code, encoded) == ("context_length_exceeded", [])


@pytest.mark.parametrize(
    "options",
    [{"variables": {"unused": [0] * 200_000}}, {"variables": {"unused": "<s>" * 200_000}}],
    ids=["values", "special tokens"],
)
def test_countless_small_things_are_refused_before_the_template_sees_them(options):
    assert refusal(user("Q"), **options).code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("num_doublings", "text"),
    [
        (7, "a" * 128 * 300),
        (7, "b" * 3000 + "a" * 128 * 300),
        (7, "a" * 128 * 300 + "b" * 3000),
        (7, ("a" * 127 + "<s>") * 300),
        (0, "<s>" * 3000),
    ],
    ids=["sparse", "dense at first", "dense at last", "mixed", "special tokens"],
)
def test_a_prompt_that_just_fits_passes(monkeypatch, num_doublings, text):
    monkeypatch.setattr(length, "_PIECE_CHARACTERS", 1000)  # so that there are many cuts
    tokenizer = tokenizer_of_runs(num_doublings)
    expected = tokenizer(text, split_special_tokens=True)["input_ids"]
    assert (
        Prompter(BARE, tokenizer_of_runs(num_doublings), len(expected)).ids(user(text)) == expected
    )


def test_what_the_template_leaves_out_does_not_count_against_the_context():
    answer = assistant("A", reasoning="Hm. " * 100_000)
    assert prompter(BARE, max_tokens=8).text(user("Q"), answer, user("U")) == "QAU"
