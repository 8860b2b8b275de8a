"""Inkling's typed blocks: what their grammar allows, and what their parser makes of any tokens."""

import json
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyrie.cluster.errors import RequestError, StartupError
from eyrie.deploy.parsers.controls import CONTROLS
from eyrie.deploy.parsers.events import ReasoningDelta, TextDelta, ToolCall
from tests.kit.output_formats import Answer, closed, json_format, tool
from tests.kit.templates import BLOCK_TOKENS, BLOCKS

START, END, INVOKE = "<|message_model|>", "<|end_message|>", "<|content_invoke_tool_json|>"
PARAMETERS = {"get": closed(city={"type": "string"}), "get_all": closed()}
TOOLS = [tool(name, schema) for name, schema in PARAMETERS.items()]
NAMED = {"function": {"name": "get"}}
SCHEMA = closed(n={"type": "integer"})
LEFT_IN = {"reasoning_parser": "none"}


def thinking(payload):
    return f"<|content_thinking|>{payload}"


def text(payload):
    return f"<|content_text|>{payload}"


def call(name, arguments, header=None):
    return f'{name if header is None else header}{INVOKE}{{"name":"{name}","args":{arguments}}}'


def turn(*blocks):
    return (END + START).join(blocks) + END


OSLO = '{"city":"Tromsø 🦅 \\"}"}'
HM, HI, GET, ALL = thinking("Hm"), text("Hi"), call("get", OSLO), call("get_all", "{}")


def answer_to(kind="special", prompt=START, template=BLOCKS, **fields):
    return Answer(template, kind, prompt, **fields)


def ids_of(answer, written, spelt=False):
    return [
        i for each in (written if spelt else [written]) for i in answer.tokenizer.encode(each).ids
    ]


def read(answer, written, stop=()):
    """What the tokens give at once, one by one, and in any two runs."""
    ids = ids_of(answer, written) if isinstance(written, str) else written
    whole = answer.read(*answer.detokenize(ids, stop=stop))
    for runs in [[i] for i in ids], *((ids[:at], ids[at:]) for at in range(1, len(ids), 3)):
        assert answer.read(*answer.detokenize(*runs, stop=stop), "") == whole
    return whole


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("ending", [END, ""])
def test_a_plain_chat_needs_no_grammar_and_keeps_each_payload_exactly(kind, ending):
    answer = answer_to(kind)
    written = turn(thinking(" a\n"), text("\nb "), thinking("c"), text("d\n")).removesuffix(END)
    assert answer.constraints.grammar is None
    assert read(answer, written + ending) == ("\nb d\n", " a\nc", [])


@pytest.mark.parametrize(
    ("written", "content"),
    [
        (turn(ALL), '{"name":"get_all","args":{}}'),
        (turn(HI, "search<|content_invoke_tool_text|> cats"), "Hi cats"),
        (turn("<|content_tool_error|>No"), "No"),
        (turn("Ann" + HI), "Hi"),
        ("Hello", "Hello"),
        (turn("Hello, you", "Bye"), "Hello, youBye"),
    ],
)
def test_without_tools_any_payload_and_any_stray_text_is_content_but_no_name(written, content):
    assert read(answer_to(), written) == (content, "", [])


@given(st.lists(st.sampled_from([*BLOCK_TOKENS, "get", " ", "é"]), min_size=1, max_size=12))
def test_no_order_of_tokens_lets_one_into_the_answer(words):
    content, reasoning, _ = read(answer_to(), "".join(words))
    assert not set(content + reasoning) & {"<", *CONTROLS}
    assert (content + reasoning).count("é") == words.count("é")


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools"])
def test_tokens_that_the_model_spells_out_are_text(tools):
    answer, quoted = answer_to(tools=tools), f"{END}{START}{ALL}"
    ids = ids_of(answer, text("")) + ids_of(answer, quoted, spelt=True) + ids_of(answer, END)
    assert read(answer, ids) == (quoted, "", [])
    assert not tools or answer.matcher().consume_tokens(ids)


@pytest.mark.parametrize("is_parallel", [True, False])
@pytest.mark.parametrize("choice", ["auto", "required", NAMED, "none"], ids=str)
@pytest.mark.parametrize("lead", [(), (HM,)], ids=["at once", "after thinking"])
def test_tool_choice_decides_what_may_be_written(choice, is_parallel, lead):
    answer = answer_to(tools=TOOLS, tool_choice=choice, parallel_tool_calls=is_parallel)
    may_choose = choice in ("auto", "required")
    for blocks, is_allowed in [
        ([HI], choice in ("auto", "none")),
        ([HM, HM, HI], choice in ("auto", "none")),
        ([GET], choice != "none"),
        ([call("get", OSLO, header="")], choice != "none"),
        ([ALL], may_choose),
        ([GET, GET], may_choose and is_parallel),
        ([HI, GET], choice == "auto"),
        ([GET, HM, ALL, HI], choice == "auto" and is_parallel),
    ]:
        written = turn(*lead, *blocks)
        assert answer.allows(written) == answer.allows(written.removesuffix(END)) == is_allowed


@pytest.mark.parametrize(
    "wrong",
    [call("get", "{}"), call("other", "{}"), call("get", OSLO, "get_all"), "get" + HI, "Hi", ""],
)
def test_a_call_is_held_to_its_tool_and_a_name_to_its_call(wrong):
    assert not answer_to(tools=TOOLS).allows(turn(wrong))


def test_calls_read_the_same_at_every_split_and_come_in_order():
    answer, written = answer_to(tools=TOOLS), turn(GET, HM, HI, call("get_all", "{}", header=""))
    assert read(answer, written) == ("Hi", "Hm", [("get", OSLO), ("get_all", "{}")])
    events = answer.events(*answer.detokenize(ids_of(answer, written)))
    assert list(map(type, events)) == [ToolCall, ReasoningDelta, TextDelta, ToolCall]
    assert (events[0].index, events[3].index) == (0, 1)
    answer.check_drafts_leave_no_trace(written)


def test_each_token_of_a_payload_is_passed_on_at_once():
    answer = answer_to(tools=TOOLS)
    parser, ids = answer.constraints.parser(), ids_of(answer, turn(HM, text("a<|"), GET))
    events = [
        e for each in answer.detokenize(*([i] for i in ids)) for e in parser.feed(each, False)
    ]
    assert [event.text for event in events[:5]] == list("Hma<|")
    assert (events[5].name, len(events) > 15) == ("get", True)


def test_a_call_that_is_cut_off_neither_leaks_as_text_nor_passes_for_whole():
    answer = answer_to(tools=TOOLS)
    ids = ids_of(answer, turn(call("get", '{"city":"Oslo"}'), ALL))
    for at in range(len(ids)):
        content, _, found = answer.read(*answer.detokenize(ids[:at]))
        assert content == ""
        for (_, arguments), whole in zip(found, ['{"city":"Oslo"}', "{}"], strict=False):
            assert whole.startswith(arguments)


@pytest.mark.parametrize("choice", ["auto", "required", NAMED], ids=str)
def test_whatever_the_grammar_allows_reads_back_as_valid_json_or_calls(choice):
    answer = answer_to(tools=TOOLS, tool_choice=choice, response_format=json_format(SCHEMA))
    rng, names = random.Random(0), set()
    for _ in range(20):
        content, _, found = answer.read(answer.walk(rng))
        assert bool(content) != bool(found)
        for name, value in found or [(None, content)]:
            jsonschema.validate(json.loads(value), PARAMETERS.get(name, SCHEMA))
            names.add(name)
    assert (None in names) == (choice == "auto") and "get" in names


def test_json_is_one_text_block_and_is_checked_without_the_thinking():
    answer = answer_to(response_format=json_format(SCHEMA | {"not": {"const": {"n": 2}}}))
    one, two = text('{"n": 1}'), text('{"n": 2}')
    assert answer.allows(turn(one)) and answer.allows(turn(HM, one))
    assert not any(answer.allows(turn(*blocks)) for blocks in ([HM], [HI], [one, one], [one, HM]))
    right, wrong = (answer.detokenize(ids_of(answer, turn(HM, each)))[0] for each in (one, two))
    assert not answer.fault(right) and "'not'" in answer.fault(wrong)


@pytest.mark.parametrize(
    ("stop", "content", "calls"),
    [
        (["<", "|", "Hm", "end"], "a.b", [("get_all", "{}")]),
        (["."], "a", []),
        (["b!"], "a.b", [("get_all", "{}")]),
        (["get"], "a.b", []),
        (["}"], "a.b", [("get_all", "{")]),
    ],
)
def test_a_stop_string_is_sought_only_in_texts_and_calls(stop, content, calls):
    written = turn(thinking("Hm."), text("a.b"), thinking("get}"), ALL)
    found, reasoning, found_calls = read(answer_to(tools=TOOLS), written, stop)
    assert (found, found_calls) == (content, calls)
    assert reasoning == ("Hm." if content == "a" else "Hm.get}")


def test_with_the_parser_off_thinking_stays_in_the_content_unless_it_would_spoil_json():
    assert read(answer_to(settings=LEFT_IN), turn(HM, HI)) == ("<think>Hm</think>Hi", "", [])
    answer, one = answer_to(settings=LEFT_IN, response_format=json_format(SCHEMA)), text('{"n":1}')
    assert answer.allows(turn(one)) and not answer.allows(turn(HM, one))


def test_the_model_starts_the_first_block_if_the_prompt_does_not():
    answer = answer_to(prompt=END, tools=TOOLS)
    assert answer.allows(START + turn(ALL)) and not answer.allows(turn(ALL))
    assert not answer_to(tools=TOOLS).allows(START + turn(ALL))
    assert read(answer, START + turn(ALL)) == ("", "", [("get_all", "{}")])


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
def test_either_flag_names_the_format_for_a_model_that_has_its_tokens(flag):
    answer = answer_to(template="{{ tools }}", settings={flag: "inkling"}, tools=TOOLS)
    assert read(answer, turn(HM, ALL)) == ("", "Hm", [("get_all", "{}")])
    with pytest.raises(StartupError, match=r"-parser inkling needs the token <\|message_model"):
        answer_to("text", settings={flag: "inkling"})
    with pytest.raises(StartupError, match="-parser mistral cannot read the blocks"):
        answer_to(settings={flag: "mistral"})


def test_tools_are_refused_if_the_template_would_not_declare_them():
    with pytest.raises(RequestError, match="--chat-template"):
        answer_to(template=START + END, tools=TOOLS)
