"""Reasoning is kept apart from the answer, and is free even where the answer is not."""

import json
import random

import jsonschema
import pytest

from eyrie.deploy.engine.detokenizer import Detokenizer
from eyrie.deploy.parsers.events import ReasoningDelta, TextDelta
from tests.kit.output_formats import (
    MARKER_KINDS,
    TEMPLATES,
    Answer,
    closed,
    json_format,
    spell_calls,
    tool,
)

TAGS = "<think></think>"
BEGUN, SWITCHED_OFF = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
SCHEMA = closed(n={"type": "integer"})
JSON = {"response_format": json_format(SCHEMA)}
LEFT_IN = {"reasoning_parser": "none"}

each_marker_kind = pytest.mark.parametrize("kind", MARKER_KINDS)
either_beginning = pytest.mark.parametrize(
    ("prompt", "start"), [("", "<think>\n"), (BEGUN, "")], ids=["by the model", "in the prompt"]
)


@each_marker_kind
@either_beginning
def test_reasoning_is_kept_apart_at_every_split(kind, prompt, start):
    answer = Answer(TAGS, kind, prompt)
    assert answer.constraints.grammar is None
    text = f"{start}Is 1 </ 2?\n\nYes.\n</think>\n\nIt is </think> so. "
    assert answer.read_every_way(text) == ("It is </think> so. ", "Is 1 </ 2?\n\nYes.", [])


@either_beginning
def test_reasoning_that_is_cut_off_is_still_reasoning(prompt, start):
    assert Answer(TAGS, prompt=prompt).read_every_way(f"{start}Let me") == ("", "Let me", [])


@each_marker_kind
@either_beginning
@pytest.mark.parametrize("stop", ["\n", "."])
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(kind, prompt, start, stop):
    answer = Answer(TAGS, kind, prompt)
    form, text = answer.constraints, f"{start}Hm.\nSo.\n</think>\n\nYes{stop}No"
    detokenizer = Detokenizer(
        answer.tokenizer, [stop], markers=form.markers, splitter=form.splitter()
    )
    kept, _ = detokenizer.extend(answer.tokenizer.encode(text).ids, is_last=False)
    assert detokenizer.is_stopped
    assert answer.read(kept) == ("Yes", "Hm.\nSo.", [])


def test_a_tag_that_the_model_repeats_after_the_prompt_is_dropped():
    assert Answer(TAGS, prompt=BEGUN).read_every_way("<think>a</think>b") == ("b", "a", [])


@pytest.mark.parametrize("text", ["", " Hi ", "<thin", "<thinker>", "Use <think>a</think>."])
def test_an_answer_that_does_not_begin_with_the_tag_is_all_content(text):
    assert Answer(TAGS).read_every_way(text) == (text, "", [])


@each_marker_kind
def test_a_prompt_that_has_closed_the_reasoning_switches_it_off(kind):
    assert Answer(TAGS, kind, SWITCHED_OFF).read("<think>a</think>b")[1] == ""
    answer = Answer(TAGS, kind, SWITCHED_OFF, **JSON)
    assert answer.allows('{"n": 1}') and not answer.allows('<think>a</think>{"n": 1}')


@each_marker_kind
def test_mistral_has_its_own_tags(kind):
    answer = Answer("[THINK][/THINK]", kind, response_format=json_format({"type": "array"}))
    for text, reasoning in ("[THINK]a[/THINK][1]", "a"), ("[1]", ""):
        assert answer.allows(text)
        assert answer.read_every_way(text) == ("[1]", reasoning, [])


@pytest.mark.parametrize(
    ("name", "thoughts"), [("qwen3", "<think>a</think>"), ("mistral", "[THINK]a[/THINK]")]
)
def test_the_flag_names_tags_that_the_template_does_not_mention(name, thoughts):
    answer, text = Answer(settings={"reasoning_parser": name}, **JSON), thoughts + '{"n": 1}'
    assert answer.allows(text)
    assert answer.read(text) == ('{"n": 1}', "a", [])


def test_tags_that_only_the_vocabulary_has_are_read_but_never_offered_by_a_grammar():
    answer = Answer()
    assert answer.read("<think>a</think>b") == ("b", "a", [])
    assert {answer.tokenizer.id_to_token(i) for i in answer.constraints.markers} == {
        "<think>",
        "</think>",
    }
    assert not Answer(**JSON).allows('<think>a</think>{"n": 1}')
    assert Answer(marker_kind="text").read("<think>a</think>b")[1] == ""


@each_marker_kind
@either_beginning
def test_json_is_enforced_only_after_the_reasoning(kind, prompt, start):
    answer, thoughts = Answer(TAGS, kind, prompt, **JSON), f"{start}Not {{json.\n</think>\n\n"
    assert answer.read_every_way(thoughts + '{"n": 1}') == ('{"n": 1}', "Not {json.", [])
    answer.check_drafts_leave_no_trace(thoughts + '{"n": 1}')
    for rest in "", "One.", '{"n": "1"}', "\n" * 9 + '{"n": 1}':
        assert not answer.allows(thoughts + rest)
    assert answer.allows('{"n": 1}') == (not prompt)
    rng = random.Random(kind)
    for _ in range(5):
        text = answer.walk(rng, thoughts if kind == "text" else start + "Hm")
        jsonschema.validate(json.loads(answer.read(text)[0]), SCHEMA)


@each_marker_kind
@either_beginning
@pytest.mark.parametrize("form", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_counts_only_after_the_reasoning(kind, prompt, start, form, choice):
    tools = [tool("f", SCHEMA)]
    answer = Answer(TEMPLATES[form] + TAGS, kind, prompt, tools=tools, tool_choice=choice)
    thought = f"Not {spell_calls(form, [('f', {})])}"
    thoughts, call = f"{start}{thought}\n</think>\n\n", spell_calls(form, [("f", {"n": 1})])
    answer.check_drafts_leave_no_trace(thoughts + call)
    assert answer.read(*thoughts, *call) == ("", thought, [("f", '{"n": 1}')])
    assert not answer.allows(thoughts + spell_calls(form, [("f", {})]))
    assert answer.allows(thoughts + "No need.") == (choice == "auto")


@each_marker_kind
@either_beginning
@pytest.mark.parametrize("form", TEMPLATES)
def test_a_model_may_reason_where_it_may_not_call(kind, prompt, start, form):
    answer = Answer(TEMPLATES[form] + TAGS, kind, prompt, tools=[tool("f")], tool_choice="none")
    thoughts = f"{start}Hm.\n</think>\n\n"
    answer.check_drafts_leave_no_trace(thoughts + "No.")
    assert answer.read(thoughts + "No.") == ("No.", "Hm.", [])
    assert not answer.allows(thoughts + spell_calls(form, [("f", {})]))


@either_beginning
def test_with_the_parser_off_reasoning_stays_in_the_content(prompt, start):
    thoughts, call = f"{start}Hm.\n</think>", spell_calls("hermes", [("f", {})])
    answer = Answer(TAGS, prompt=prompt, settings=LEFT_IN)
    assert answer.read_every_way(thoughts + "\n\nYes.") == (thoughts + "\n\nYes.", "", [])
    answer = Answer(TAGS, prompt=prompt, settings=LEFT_IN, tools=[tool("f")])
    assert answer.read_every_way(f"{thoughts}\n\n{call}") == (thoughts, "", [("f", "{}")])


def test_with_the_parser_off_a_model_may_not_begin_reasoning_that_would_spoil_its_json():
    answer = Answer(TAGS, settings=LEFT_IN, **JSON)
    assert answer.allows('{"n": 1}') and not answer.allows('<think>a</think>{"n": 1}')


def test_events_come_in_the_order_that_the_model_wrote_them():
    answer = Answer(TEMPLATES["hermes"] + "<think>", tools=[tool("f")])
    events = answer.events(f"<think>Hm</think>Well.{spell_calls('hermes', [('f', {})] * 2)}")
    assert events[:2] == [ReasoningDelta("Hm"), TextDelta("Well.")]
    assert [(call.index, call.name, call.arguments) for call in events[2:]] == [
        (0, "f", "{}"),
        (1, "f", "{}"),
    ]
