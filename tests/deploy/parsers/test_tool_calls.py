"""Each format of tool calls: what its grammar allows, and what its reader makes of that."""

import json
import random
import re

import jsonschema
import pytest

from eyrie.cluster.errors import RequestError
from eyrie.deploy.parsers.detection import find_tool_format
from eyrie.deploy.parsers.tool_formats.gemma4 import GEMMA4
from eyrie.deploy.parsers.tool_formats.hermes import HERMES
from eyrie.deploy.parsers.tool_formats.llama import LLAMA
from eyrie.deploy.parsers.tool_formats.mistral import MISTRAL_ARGS, MISTRAL_LIST
from eyrie.deploy.parsers.tool_formats.pythonic import PYTHONIC
from eyrie.deploy.parsers.tool_formats.qwen_xml import QWEN_XML
from tests.kit.output_formats import (
    MARKER_KINDS,
    TEMPLATES,
    Answer,
    closed,
    json_format,
    spell_calls,
    tool,
)

DAYS = {"type": "array", "items": {"type": "integer"}, "maxItems": 3}
PARAMETERS = {
    "get": closed(city={"type": "string"}, days=DAYS) | {"required": ["city"]},
    "get_all": closed(),
    "log.note": {"type": "object"},
}
TOOLS = [tool("get", PARAMETERS["get"], True), tool("get_all"), tool("log.note", {})]
GET = ("get", {"city": 'Tromsø 🦅 "}]) \\', "days": [1, 2]})
ALL, NOTE = ("get_all", {}), ("log.note", {"a": {"b": [None, True]}, "n": -1.5})
NAMED = {"function": {"name": "get"}}
OPENERS = {
    "hermes": "",
    "llama": "<|python_tag|>",
    "pythonic": "<|python_start|>",
    "mistral_list": "",
    "mistral_args": "",
    "qwen_xml": "",
    "gemma4": "",
}

each_format = pytest.mark.parametrize("form", TEMPLATES)
each_marker_kind = pytest.mark.parametrize("kind", MARKER_KINDS)


def answer_in(form, kind="special", tools=TOOLS, **fields):
    return Answer(TEMPLATES[form], kind, tools=tools, **fields)


def opener_of(form, kind):
    """One that may be left out is not offered to a model that would have to spell it."""
    return "" if kind == "text" else OPENERS[form]


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@each_format
@each_marker_kind
@pytest.mark.parametrize("is_parallel", [True, False])
@pytest.mark.parametrize("choice", ["auto", "required", NAMED, "none"], ids=str)
def test_tool_choice_decides_what_may_be_written(form, kind, choice, is_parallel):
    answer = answer_in(form, kind, tool_choice=choice, parallel_tool_calls=is_parallel)
    may_choose = choice in ("auto", "required")
    assert answer.allows("It is sunny.") == (choice in ("auto", "none"))
    for opener in {"", opener_of(form, kind)}:
        assert answer.allows(opener + spell_calls(form, [GET])) == (choice != "none")
        assert answer.allows(opener + spell_calls(form, [NOTE])) == may_choose
        both = opener + spell_calls(form, [GET, GET])
        assert answer.allows(both) == (may_choose and is_parallel)


@each_format
@each_marker_kind
@pytest.mark.parametrize("spelt", [False, True])
def test_a_call_is_held_to_its_tool_even_if_its_marker_is_spelt_out(form, kind, spelt):
    answer = answer_in(form, kind)
    for call in ("get", {}), ("get", {"city": "", "days": 1}), ("get_all", {"x": 1}):
        assert not answer.allows(spell_calls(form, [call]), spelt)
    assert not answer.allows(OPENERS[form] + spell_calls(form, [("other", {})]), spelt)
    assert not answer.allows(spell_calls(form, [GET]) + " Done.", spelt)
    assert not answer_in(form, kind, tool_choice="none").allows(spell_calls(form, [GET]), spelt)


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_read_the_same_at_every_split(form, choice):
    calls = [GET, ALL, NOTE]
    answer = answer_in(form, tool_choice=choice)
    content, _, found = answer.read_every_way(spell_calls(form, calls))
    assert (content, parsed(found)) == ("", calls)


@each_format
def test_arguments_stream_as_they_come_after_a_first_piece_with_id_and_name(form):
    parser = answer_in(form).constraints.parser()
    text = spell_calls(form, [GET, ALL])
    pieces = [call for letter in text for call in parser.feed(letter, False)]
    heads = [piece for piece in pieces if piece.id or piece.name]
    assert [(head.index, head.name) for head in heads] == [(0, "get"), (1, "get_all")]
    assert pieces[0] is heads[0] and len(pieces) > 20
    assert heads[0].id != heads[1].id
    assert re.fullmatch("[A-Za-z0-9]{9}" if "mistral" in form else r"call_\w+", heads[0].id)


@each_format
@each_marker_kind
def test_text_before_the_calls_is_content(form, kind):
    answer = answer_in(form, kind)
    text = f"Let me [see] <if> {{so}}.\n\n{OPENERS[form]}{spell_calls(form, [GET])}"
    assert answer.allows(text)
    content, _, found = answer.read_every_way(text)
    assert (content, parsed(found)) == ("Let me [see] <if> {so}.", [GET])


@each_format
@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        " a <tool_cal> or [TOOL_CALL] \n",
        "ends in <tool_c",
        '{"name": "Bob", "parameters": {}}',
        '{"name": "get", "age": 3}',
        '{"name": "get"',
        "[get] [1, 2]",
        "[getter(x=1)]",
        'Write {"name": "get", "parameters": {}} or [get()].',
    ],
)
def test_text_that_only_looks_like_a_call_is_kept_whole(form, text):
    for choice in "auto", "none":
        answer = answer_in(form, tool_choice=choice)
        assert answer.allows(text)
        assert answer.read_every_way(text) == (text, "", [])


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_cut_off_neither_leaks_as_text_nor_passes_for_whole(form, choice):
    answer = answer_in(form, tool_choice=choice)
    text = OPENERS[form] + spell_calls(form, [GET, NOTE])
    whole = answer.read(text)[2]
    opener = next(filter(text.startswith, answer.constraints.spec.calls.format.openers))
    for at in range(len(opener) if choice == "auto" else 0, len(text)):
        content, _, found = answer.read(text[:at])
        assert content == ""
        assert answer.read(*text[:at], "")[2] == found
        for (name, arguments), (whole_name, whole_arguments) in zip(found, whole, strict=False):
            assert name == whole_name and whole_arguments.startswith(arguments)


@each_marker_kind
@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"name":"get_all","arguments":{}}</tool_call>\n'),
        ("llama", '{\n    "type": "function",\n    "name": "get_all",\n    "parameters": {}\n}'),
        ("llama", '<|python_start|><|python_end|>{"name": "get_all", "parameters": {}}'),
        ("llama", '<|python_start|>{"name": "get_all", "parameters": {}}<|python_end|>'),
        ("pythonic", "<|python_start|>[get_all()]<|python_end|>"),
        ("mistral_list", '[TOOL_CALLS] [{"name": "get_all", "arguments": {}}]'),
        ("mistral_args", "[TOOL_CALLS]get_all[CALL_ID]a1B2c3D4e[ARGS]{}"),
        ("qwen_xml", "<tool_call><function=get_all></function></tool_call>"),
        ("gemma4", "<|tool_call>call:get_all{ }<tool_call|>"),
    ],
)
def test_the_other_spellings_of_a_format_are_calls_too(form, text, kind):
    for choice in "auto", "required":
        answer = answer_in(form, kind, tool_choice=choice)
        if kind != "text" or choice == "auto" or not OPENERS[form]:
            assert answer.allows(text)
        assert answer.read_every_way(text) == ("", "", [("get_all", "{}")])


@each_format
@each_marker_kind
@pytest.mark.parametrize("choice", ["auto", "required", "none"])
def test_drafts_are_taken_back_at_every_position(form, kind, choice):
    text = opener_of(form, kind) + spell_calls(form, [GET, ALL])
    texts = {"auto": [text, spell_calls(form, [ALL]), "Hm <t [T"], "required": [text]}
    for each in texts.get(choice, ['{"name": <tool [TOOL']):
        answer_in(form, kind, tool_choice=choice).check_drafts_leave_no_trace(each)


@each_format
@each_marker_kind
@pytest.mark.parametrize("choice", ["auto", "required", NAMED], ids=str)
def test_whatever_the_grammar_allows_reads_back_as_valid_calls(form, kind, choice):
    rng, answer = random.Random(form + kind), answer_in(form, kind, tool_choice=choice)
    start = "So. " + answer.constraints.spec.calls.format.openers[0] if choice == "auto" else ""
    for _ in range(4):
        text = answer.walk(rng, start)
        content, _, found = answer.read(text)
        assert answer.read(*text, "") == (content, "", found)
        assert found and content == ("So." if start else ""), text
        assert choice != NAMED or [name for name, _ in found] == ["get"]
        for name, arguments in parsed(found):
            jsonschema.validate(arguments, PARAMETERS[name])


@each_format
@each_marker_kind
def test_with_a_response_format_the_answer_is_either_that_json_or_calls(form, kind):
    schema = closed(name={"type": "string"})
    answer = answer_in(form, kind, response_format=json_format(schema))
    content, calls = '{"name": "get"}', spell_calls(form, [GET])
    assert answer.allows(content) and answer.allows(calls) and not answer.allows("Hello")
    assert parsed(answer.read_every_way(calls)[2]) == [GET]
    for text in content, '{"name": "<tool_call> [TOOL_CALLS] <|python_tag|>"}':
        assert answer.read_every_way(text) == (text, "", [])
    rng = random.Random(0)
    for _ in range(6):
        content, _, found = answer.read(answer.walk(rng))
        assert bool(content) != bool(found)
        for name, value in parsed(found or [(None, content)]):
            jsonschema.validate(value, PARAMETERS.get(name, schema))


@each_format
@pytest.mark.parametrize("choice", ["required", NAMED], ids=str)
def test_a_response_format_is_no_way_around_a_required_call(form, choice):
    answer = answer_in(form, tool_choice=choice, response_format={"type": "json_object"})
    calls = spell_calls(form, [GET])
    assert answer.allows(calls) and not answer.fault(calls) and not answer.allows("{}")


@each_format
def test_whitespace_between_the_words_of_a_call_are_bounded(form):
    answer, text = answer_in(form, tool_choice="required"), spell_calls(form, [NOTE, ALL])
    if form == "qwen_xml":  # where a value of any type may be a string, which needs no quotes
        text = spell_calls(form, [ALL, ALL])
    for blanks in " " * 80, "\n" * 8:
        for at in range(len(text) + 1):
            if text[:at].count('"') % 2 == 0:
                assert not answer.allows(text[:at] + blanks + text[at:]), at


@each_format
def test_only_a_strict_tool_is_checked_for_what_its_grammar_leaves_out(form):
    schema = closed(tags={"type": "array", "uniqueItems": True})
    right, wrong = (spell_calls(form, [("tag", {"tags": [1, n]})]) for n in (2, 1))
    strict = answer_in(form, tools=[tool("tag", schema, strict=True)])
    assert strict.allows(right) and not strict.fault(right)
    assert re.search("'tag'.*'uniqueItems' at /tags", strict.fault(wrong))
    assert not answer_in(form, tools=[tool("tag", schema)]).fault(wrong)


@each_format
@pytest.mark.parametrize(
    "odd",
    [
        {"anyOf": [{"not": {}}, {"type": "string"}]},
        {"type": "string", "pattern": "(", "maxLength": "3"},
        {"$ref": "#/$defs/gone"},
    ],
)
def test_an_odd_argument_leaves_the_others_enforced(form, odd):
    schema = closed(unit={"enum": ["C", "F"]}, note=odd) | {"required": ["unit"]}
    answer = answer_in(form, tools=[tool("f", schema)])
    assert answer.allows(spell_calls(form, [("f", {"unit": "C", "note": "x"})]))
    for wrong in {"unit": "K"}, {"note": "x"}:
        assert not answer.allows(spell_calls(form, [("f", wrong)]))


@each_format
def test_a_tool_that_lists_no_parameters_is_called_with_none(form):
    answer = answer_in(form, tools=[tool("f", {"type": "object", "properties": {}})])
    assert answer.allows(spell_calls(form, [("f", {})]))
    assert not answer.allows(spell_calls(form, [("f", {"a": "its value"})]))


def test_json_that_begins_like_a_call_is_content_unless_it_fits_the_tool():
    answer = answer_in("llama", response_format={"type": "json_object"})
    unfit = spell_calls("llama", [("get", {"city": 1})])
    assert answer.allows(unfit)
    assert answer.read_every_way(unfit) == (unfit, "", [])
    assert parsed(answer.read_every_way(spell_calls("llama", [GET]))[2]) == [GET]


def test_keyword_arguments_keep_their_definitions_and_may_be_left_out():
    node = closed(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
    properties = {"a": {"type": "integer"}, "b": {"$ref": "#/$defs/node"}, "c": False}
    answer = answer_in(
        "pythonic", tools=[tool("f", {"properties": properties, "$defs": {"node": node}})]
    )
    for text in "", "a=1", 'b={"next": {"next": null}}', 'a=1, b={"next": null}':
        assert answer.allows(f"[f({text})]")
    for text in "b={}", "c=1", "a=1,", ', b={"next": null}':
        assert not answer.allows(f"[f({text})]")


def test_a_keyword_argument_that_nothing_satisfies_does_not_fail_a_lenient_tool():
    answer_in("pythonic", tools=[tool("f", {"properties": {"a": {"enum": []}}})]).guide()


@each_format
@pytest.mark.parametrize("name", ["mcp__files-read", "天気", 'a"b\\c/d', "x\x7f", "a b", "f(x)"])
def test_any_name_is_called_or_refused_for_a_format_that_cannot_spell_it(form, name):
    if form in ("pythonic", "mistral_args", "qwen_xml", "gemma4") and name in ("a b", "f(x)"):
        with pytest.raises(RequestError, match="without spaces and brackets"):
            answer_in(form, tools=[tool(name)])
        return
    answer, text = answer_in(form, tools=[tool(name)]), spell_calls(form, [(name, {})])
    assert answer.allows(text)
    assert answer.read(text) == ("", "", [(name, "{}")])


@pytest.mark.parametrize(
    ("template", "asked", "tokens", "found"),
    [
        (TEMPLATES["hermes"], "auto", [], HERMES),
        (r'{{ tools }}{{ "<tool_call>{\"arguments\": 1}" }}', "auto", [], HERMES),
        (TEMPLATES["llama"], "auto", [], LLAMA),
        ('{{ tools }}<|header_start|>"parameters": ', "auto", [], LLAMA),
        (TEMPLATES["pythonic"], "auto", [], PYTHONIC),
        (TEMPLATES["mistral_list"], "auto", ["[ARGS]"], MISTRAL_LIST),
        (TEMPLATES["mistral_args"], "auto", [], MISTRAL_ARGS),
        (TEMPLATES["qwen_xml"] + '"arguments":', "auto", [], QWEN_XML),
        (TEMPLATES["gemma4"], "auto", [], GEMMA4),
        ("{{ tools }}", "qwen3_xml", [], QWEN_XML),
        ("{{ tools }}", "gemma4", [], GEMMA4),
        ('{{ tools }}<tool_call><function=f>"arguments":', "auto", [], None),
        ("{{ tools }}", "llama3_json", [], LLAMA),
        ("{{ tools }}", "mistral", [], MISTRAL_LIST),
        ("{{ tools }}", "mistral", ["[ARGS]"], MISTRAL_ARGS),
        # The prompt describes the tools in Hermes' way to each of these.
        ("You have no tools.", "auto", [], HERMES),
        ("{{ messages[0].tools }}", "auto", [], HERMES),
        ("[INST]{{ messages }}", "mistral", ["[TOOL_CALLS]"], HERMES),
        ("{% broken", "auto", [], HERMES),
    ],
)
def test_the_format_is_the_one_that_the_prompt_asks_for(template, asked, tokens, found):
    assert find_tool_format(asked, template, tokens) is found


def test_an_unknown_format_is_refused_unless_no_call_is_wanted():
    with pytest.raises(RequestError, match="--tool-call-parser"):
        Answer("{{ tools }}", tools=TOOLS)
    assert Answer("{{ tools }}", tools=TOOLS, tool_choice="none").constraints.grammar is None


@each_format
def test_without_tools_the_answer_is_free_and_untouched(form):
    answer, text = answer_in(form, tools=[]), spell_calls(form, [GET])
    assert answer.constraints.grammar is None
    assert answer.read(text) == (text, "", [])
