"""Qwen's XML and Gemma 4's calls, whose strings have no escapes, and Gemma 4's thought channel."""

import json
import random

import jsonschema
import pytest

from eyrie.cluster.errors import RequestError
from tests.kit.output_formats import (
    MARKER_KINDS,
    TEMPLATES,
    Answer,
    closed,
    json_format,
    spell_calls,
    tool,
)

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
TEXTS = [
    *("", " ", "\n", "\n  indented\n\n", "42", "007", "true", "null", '"quoted"', '{"a": 1}'),
    *("a < b\\n\t\x01", "<parameter=y>x</parameter>", "\n</param", '<|"', "a:b,c}", "🦅\r\n"),
]

each_format = pytest.mark.parametrize("form", ["qwen_xml", "gemma4"])


def answer_in(form, parameters, kind="special"):
    return Answer(TEMPLATES[form], kind, tools=[tool("f", parameters)], tool_choice="required")


def arguments_of(answer, text):
    """What the tool gets for a call that the grammar allows, be it streamed or whole."""
    assert answer.allows(text), text
    tokens = [[token_id] for token_id in answer.tokenizer.encode(text).ids]
    content, _, [(_, arguments)] = whole = answer.read(text)
    assert answer.read(*answer.detokenize(*tokens)) == whole and not content
    return json.loads(arguments)


def xml(text):
    return spell_calls("qwen_xml", [("f", {"x": text})])


@each_format
@pytest.mark.parametrize("kind", MARKER_KINDS)
def test_a_string_arrives_exactly_as_written(form, kind):
    answer = answer_in(form, closed(x=STRING, y=STRING), kind)
    for text in TEXTS:
        given = {"x": text, "y": text}
        assert arguments_of(answer, spell_calls(form, [("f", given)])) == given


@each_format
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "integer", "maximum": 9}, [9, -3], [10, 1.5, "x", None]),
        ({"type": ["number", "boolean"]}, [1e-07, -0.5, True, False], ["", [1]]),
        ({"enum": ["C", "", "a\n", "7", 8, None]}, ["C", "", "a\n", "7", 8, None], ["F", 9]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ['"\n', "é🦅\\"], ["a", "abcd"]),
        ({"type": "string", "pattern": '^(?!b)[a-c"]+\\s$'}, ['a"\n', "c "], ["ba ", "a\\n"]),
        ({"type": "string", "format": "date"}, ["2026-01-31"], ["tomorrow"]),
        ({"type": ["string", "null"], "maxLength": 2}, ["nu", None], ["nul"]),
        ({"anyOf": [STRING, INTEGER | {"minimum": 9}]}, ["5", "09", "9 a", 9], []),
        ({"anyOf": [STRING, closed(a=INTEGER)]}, [{"a": 1}, '{"a": "1"}', '{"a": 1} '], []),
        ({"items": {"enum": ["a", 1]}, "type": "array", "uniqueItems": True}, [[1, "a"]], [[1, 1]]),
        (closed(a=closed(b=STRING | {"maxLength": 2})), [{"a": {"b": "\n}"}}], [{"a": {}}]),
        ({}, ["a", 1, None, [], {}, [[], {"two words": ['"', {}]}, 2]], []),
    ],
)
def test_a_value_is_held_to_its_schema_and_gets_its_type(form, schema, right, wrong):
    answer = answer_in(form, closed(x=schema))
    for value in right:
        found = arguments_of(answer, spell_calls(form, [("f", {"x": value})]))
        assert json.dumps(found) == json.dumps({"x": value})
    for value in wrong:
        assert not answer.allows(spell_calls(form, [("f", {"x": value})])), value


@each_format
@pytest.mark.parametrize("count", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_whatever_the_grammar_allows_fits_the_schema(form, count):
    schema = closed(
        a={"type": ["string", "null", "boolean"], "minLength": 1, "maxLength": 5},
        b={"anyOf": [{"enum": ["1", "None"]}, INTEGER | {"minimum": 2}, NULL]},
        c={"type": "array", "items": closed(d=STRING | {"pattern": "^[a-z\n]+$"}), "maxItems": 2},
    )
    schema |= {"patternProperties": {"^n[0-9]$": INTEGER}}
    answer, rng = answer_in(form, schema), random.Random(form)
    for _ in range(count):
        text = answer.walk(rng)
        for _, arguments in answer.read(*text, "")[2]:
            jsonschema.validate(json.loads(arguments), schema)


@each_format
def test_a_string_that_could_have_been_null_is_streamed(form):
    parser = answer_in(form, closed(x={"type": ["string", "null"]})).constraints.parser()
    begun = spell_calls(form, [("f", {"x": "nuts…"})]).partition("…")[0]
    assert "".join(call.arguments for call in parser.feed(begun, False)) == '{"x": "nuts'


@each_format
def test_a_long_limit_leaves_the_masks_affordable_next_to_a_delimiter(form):
    answer = answer_in(form, closed(x=STRING | {"maxLength": 100_000}))
    answer.check_drafts_leave_no_trace(spell_calls(form, [("f", {"x": '<|"|\n</parameter'})]))


@each_format
def test_a_string_cannot_hold_what_ends_it(form):
    end = {"qwen_xml": "\n</parameter>", "gemma4": '<|"|>'}[form]
    answer = answer_in(form, closed(x=STRING), "text")
    assert not answer.allows(spell_calls(form, [("f", {"x": f"a{end}b"})]))
    with pytest.raises(RequestError, match="would end it"):
        answer_in(form, closed(x={"const": f"a{end}b"}))


@each_format
def test_a_name_that_holds_what_ends_it_is_refused(form):
    with pytest.raises(RequestError, match="without spaces and brackets"):
        Answer(TEMPLATES[form], tools=[tool("a{b>c")])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": ["boolean", "null"]}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": ["None", None]}, "None", "None"),
        (STRING, "True", "True"),
    ],
)
def test_qwen_may_write_a_scalar_as_python_does(schema, text, value):
    assert arguments_of(answer_in("qwen_xml", closed(x=schema)), xml(text)) == {"x": value}


def test_qwen_may_leave_out_the_line_of_an_empty_string():
    text = xml("").replace("\n\n", "\n")
    assert arguments_of(answer_in("qwen_xml", closed(x=STRING)), text) == {"x": ""}
    assert not answer_in("qwen_xml", closed(x=STRING | {"minLength": 1})).allows(text)


def test_gemma_writes_names_in_its_templates_order_and_quotes_those_that_it_must():
    answer = answer_in("gemma4", closed(b=NULL, C={}, **{"a:b": INTEGER}))
    text = '<|tool_call>call:f{<|"|>a:b<|"|>:1, b: None,C:{<|"|>c,d<|"|>:2}}<tool_call|>'
    assert arguments_of(answer, text) == {"a:b": 1, "b": None, "C": {"c,d": 2}}


def test_gemma_quotes_unlisted_names_that_cannot_be_bare():
    answer = answer_in("gemma4", {"type": "object", "propertyNames": {"pattern": "^x:[0-9]$"}})
    text = '<|tool_call>call:f{<|"|>x:1<|"|>:1}<tool_call|>'
    answer.check_drafts_leave_no_trace(text)
    assert arguments_of(answer, text) == {"x:1": 1}


def test_gemma_may_stop_for_results_only_after_a_call():
    template = TEMPLATES["gemma4"] + "<|channel>"
    answer = Answer(template, tools=[tool("f")], tool_choice="required")
    call = spell_calls("gemma4", [("f", {})])
    assert answer.allows(call) and answer.allows(call + "<|tool_response>")
    assert not answer.allows(f"{call}<|tool_response>{call}")
    assert not answer.allows(f"<|channel>thought\n<|tool_response><channel|>{call}")


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize(
    ("prompt", "start"),
    [("model\n", "<|channel>thought\n"), ("<tool_response|><|channel>thought\n", "")],
)
def test_gemmas_thoughts_come_without_their_channels_name(kind, prompt, start):
    template, fields = "<|channel><channel|>", {"response_format": json_format(closed(n=INTEGER))}
    answer = Answer(template, kind, prompt, **fields)
    for thought in "thought so", "":
        text = f'{start}{thought}\n<channel|>{{"n": 1}}'
        assert answer.allows(text) and not answer.allows(text.replace("1", "a"))
        assert answer.read_every_way(text) == ('{"n": 1}', thought, [])
    switched_off = Answer(template, kind, "model\n<|channel>thought\n<channel|>", **fields)
    assert switched_off.allows('{"n": 1}')
    assert not switched_off.allows('<|channel>thought\n<channel|>{"n": 1}')
