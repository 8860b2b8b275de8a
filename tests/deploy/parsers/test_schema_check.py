"""What a grammar leaves out of a schema is checked in the finished JSON."""

import json

import pytest
from pydantic import TypeAdapter

from eyrie.deploy.structured import validator
from tests.kit.output_formats import Answer, closed, json_format
from tests.kit.schemas import STRING, chain

TAGS = closed(tags=TypeAdapter(set[str]).json_schema())


def answer_to(schema):
    return Answer(response_format=json_format(schema))


@pytest.mark.parametrize(
    ("keyword", "schema", "valid", "invalid"),
    [
        ("uniqueItems", TAGS, {"tags": ["b", "a"]}, {"tags": ["a", "a"]}),
        ("uniqueItems", TAGS | {"nullable": True}, None, {"tags": ["a", "a"]}),
        ("not", {"not": {"const": 1}}, 2, 1),
        ("contains", {"contains": {"const": 1}}, [2, 1], [2]),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1),
        ("required", {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ("maximum", {"if": {"minimum": 5}, "then": {"maximum": 6}}, 6, 7),
        ("pattern", STRING | {"pattern": r"^(.)\1$"}, "aa", "ab"),
    ],
)
def test_json_that_breaks_a_relaxed_keyword_is_an_error_that_names_it(
    keyword, schema, valid, invalid
):
    answer, valid, invalid = answer_to(schema), json.dumps(valid), json.dumps(invalid)
    assert answer.allows(valid) and not answer.fault(valid)
    assert f"breaks the keyword '{keyword}" in answer.fault(invalid)


def test_a_relaxed_keyword_leaves_its_neighbours_enforced():
    assert not any(map(answer_to(TAGS).allows, ['{"tags": [1]}', "{}"]))


def test_only_an_answer_that_ran_out_of_tokens_may_be_unfinished():
    answer = answer_to(TAGS)
    assert not answer.fault('{"tags": ["a', is_out_of_tokens=True)
    assert "before it was whole" in answer.fault('{"tags": ["a')
    assert "uniqueItems" in answer.fault('{"tags": ["a", "a"]}', is_out_of_tokens=True)


def test_a_check_that_would_never_end_fails_its_own_answer_alone(monkeypatch):
    answer = answer_to(chain(60, lambda ref: {"allOf": [ref, ref | {"minLength": 1}]}))
    with monkeypatch.context() as patch:
        patch.setattr(validator, "MAX_CHECKING_S", 0.1)
        assert "could not be checked" in answer.fault('"a"')
    assert not answer_to(TAGS).fault('{"tags": []}')
