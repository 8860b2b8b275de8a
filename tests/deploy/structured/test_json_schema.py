"""The grammar of a schema allows its valid JSON, and no schema can harm the server."""

import datetime
import enum
import json
import multiprocessing
import random
import resource
import uuid
from decimal import Decimal
from itertools import permutations, product
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import pydantic_function_tool
from pydantic import UUID4, BaseModel, Field

from eyrie.cluster.errors import RequestError
from eyrie.deploy.structured.json_schema import limits
from tests.kit.output_formats import TEMPLATES, Answer, closed, json_format, tool
from tests.kit.schemas import (
    OVER_A_LIMIT,
    STRING,
    chain,
    compile_or_refuse,
    costly_requests,
    many,
    nested,
)

# As pydantic 2.12 writes a Decimal, and one with max_digits=5 and decimal_places=2.
ANY_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
SHORT_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def answer_to(schema):
    return Answer(response_format=json_format(schema))


def refusal_of(schema):
    with pytest.raises(RequestError) as refused:
        answer_to(schema)
    assert (refused.value.status, refused.value.param) == (400, "response_format")
    return str(refused.value)


class Colour(enum.Enum):
    RED = "red"
    GREY = 'grå "ish"'


class Egg(BaseModel):
    kind: Literal["egg"]
    grams: float = Field(gt=0, le=99.5)


class Chick(BaseModel):
    kind: Literal["chick"]
    days: int = Field(ge=-3, lt=70, multiple_of=3)


class Nest(BaseModel):
    colour: Colour = Field(description="Beside a $ref")
    young: list[Annotated[Egg | Chick, Field(discriminator="kind")]] = Field(max_length=2)
    place: tuple[int, bool]
    note: str | None = Field(None, min_length=2, max_length=5)


class Tree(BaseModel):
    ring: str = Field(pattern=r"^[A-Z]{2}-\d{3}$")
    branches: list["Tree"] = Field(max_length=1)


class Formats(BaseModel):
    day: datetime.date
    moment: datetime.datetime
    any_id: uuid.UUID
    id4: UUID4
    price: Decimal


class Order(BaseModel):
    colours: set[Colour]
    total: Decimal = Field(max_digits=5, decimal_places=2)


@pytest.mark.parametrize("model", [Nest, Tree, Formats, Order])
@pytest.mark.parametrize("is_strict", [False, True])
def test_whatever_a_pydantic_schema_allows_is_valid(model, is_strict):
    strict = pydantic_function_tool(model)["function"]["parameters"]
    schema = strict if is_strict else model.model_json_schema()
    answer, rng = answer_to(schema), random.Random(0)
    for _ in range(10):
        text = answer.walk(rng)
        jsonschema.validate(json.loads(text), schema)
        if model in (Nest, Tree):  # where pydantic asks for more than its schema says
            model.model_validate_json(text)
    answer.check_drafts_leave_no_trace(SAMPLES[model])


SAMPLES = {
    Nest: '{"colour": "red", "young": [{"kind": "chick", "days": 3}], "place": [1, true], '
    '"note": "é🦅"}',
    Tree: '{\n  "ring": "AB-123",\n  "branches": [{"ring":"CD-456","branches":[]}]\n}',
    Formats: '{"day": "2024-02-29", "moment": "2024-01-01T10:00:00Z", '
    f'"any_id": "{uuid.UUID(int=1)}", "id4": "{uuid.UUID(int=1, version=4)}", "price": "1.50"}}',
    Order: '{"colours": ["red"], "total": "123.45"}',
}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (STRING | {"nullable": True}, [None, "j"], [1]),
        ({"enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({"type": "OBJECT", "properties": {"a": {"type": "INTEGER"}}}, [{"a": 1}], [{"a": ""}]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.5, 1e-9], [0, -1]),
        ({"items": [STRING, {"const": 1}], "additionalItems": False}, [["", 1]], [["", 1, 2]]),
        ({"type": "integer", "maximum": 2**64}, [2**64], [2**64 + 1]),
        ({"type": "number", "minimum": 0, "maximum": 1}, [1e-8, 2.5e-300], [1e16, -1e-8]),
        ({"type": "number", "minimum": 1}, [6.02e23, 1e300], [1e-8]),
        ({"type": "number", "minimum": -3e-30, "maximum": -2e-30}, [-2.5e-30], [-3.1e-30, 0]),
        ({"properties": {"a": STRING | {"required": True}}}, [{"a": ""}], [{}]),
        ({"propertyNames": {"format": "date"}}, [{"2024-02-29": 1}], [{"day": 1}]),
        ({"const": 2**53 + 1}, [2**53 + 1], [2**53]),
        ({"items": {"enum": ["a", "b"]}, "uniqueItems": True}, [["b", "a"]], [["a", "a"]]),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}], [{"c": 1}]),
        ({"propertyNames": {"pattern": "^x"}}, [{"xa": 1}], [{"a": 1}]),
        (many(3) | {"maxProperties": 1}, [{"p2": ""}], [{"p2": "", "p0": ""}]),
        (many(3) | {"minProperties": 2}, [{"p2": "", "p0": ""}], [{"p2": ""}]),
        (STRING | {"pattern": SHORT_DECIMAL}, ["-123.45", "7"], [".", "1.234", "1234", "7 kg"]),
        (STRING | {"pattern": r"^(?!ab)\w+$"}, ["ba", "a"], ["abc", "a b"]),
        (
            STRING | {"pattern": ZOD_EMAIL, "format": "email"},
            ["a.b@c.de"],
            [".a@c.de", "a..b@c.de"],
        ),
    ],
)
def test_the_grammar_enforces_what_generators_write(schema, valid, invalid):
    answer = answer_to(schema)
    for text in map(json.dumps, valid):
        assert answer.allows(text) and not answer.fault(text), text
    assert not any(answer.allows(json.dumps(value)) for value in invalid)


def test_optional_properties_may_come_in_any_order_but_only_once():
    integer = {"type": "integer"}
    schema = closed(end=integer, unit=STRING, start=integer) | {"required": ["unit"]}
    answer, members = answer_to(schema), ['"start": 10', '"end": 20', '"unit": "s"']
    for order in permutations(members):
        assert answer.allows(f"{{{', '.join(order)}}}")
    answer.check_drafts_leave_no_trace(f"{{{', '.join(members)}}}")
    assert not answer.allows('{"start": 10, "end": 20}')
    assert not answer.allows('{"start": 10, "unit": "s", "start": 10}')


def test_more_optional_properties_than_a_rule_has_bits_may_come_in_any_order():
    backwards = {f"p{n}": "" for n in reversed(range(100))}
    assert answer_to(many(100) | {"additionalProperties": False}).allows(json.dumps(backwards))


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        ({"type": "number", "minimum": 0, "maximum": 1}, "0."),
        ({"type": "number"}, "1e"),
        ({"type": "integer"}, ""),
        ({"type": "number", "multipleOf": 0.01}, "0."),
        (STRING | {"pattern": ANY_DECIMAL}, '"0.'),
        (STRING | {"format": "date-time"}, '"2024-01-01T10:00:00.'),
        ({"type": "array"}, "[0."),
    ],
)
def test_a_model_that_repeats_a_digit_is_made_to_stop(schema, start):
    answer = answer_to(schema)
    token_ids = answer.tokenizer.encode(start + "3" * 70).ids
    assert len(start) < answer.matcher().try_consume_tokens(token_ids) < len(token_ids)


BOUNDS = st.integers(-1200, 1200) | st.integers(-12_000, 12_000).map(lambda n: n / 1000)
BOUND_KEYWORDS = st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])


@given(
    st.sampled_from(["integer", "number"]),
    st.dictionaries(BOUND_KEYWORDS, BOUNDS, max_size=2),
    st.lists(BOUNDS, max_size=5),
)
def test_a_number_is_allowed_exactly_if_it_is_within_its_bounds(kind, bounds, numbers):
    schema = {"type": [kind, "null"]} | bounds
    answer, oracle = answer_to(schema), jsonschema.Draft202012Validator(schema)
    near = [
        round(bound + step, 3) for bound in bounds.values() for step in (-1, -0.001, 0, 0.001, 1)
    ]
    for number in [*numbers, *near]:
        number = int(number) if number == int(number) else number
        assert answer.allows(json.dumps(number)) == oracle.is_valid(number), number
        if kind == "number" and number:
            assert answer.allows(f"{number:.7e}") == oracle.is_valid(number), number


NAMES = st.sampled_from("abc")
SCALARS = st.sampled_from([None, True, 0, 1, 7, 1.5, "", "a", "ab", "ba"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)


def schemas_of(inner):
    keywords = {
        "type": st.sampled_from(["object", "array", "string", "number", ["integer", "null"]]),
        "enum": st.lists(SCALARS, min_size=1, max_size=3),
        "pattern": st.sampled_from(["^a", "b$", "^(?!a)"]),
        "required": st.lists(NAMES, max_size=1),
        "properties": st.dictionaries(NAMES, inner, max_size=2),
        **dict.fromkeys(["minimum", "maxLength", "minItems", "maxItems"], st.integers(0, 2)),
        **dict.fromkeys(["minProperties", "maxProperties"], st.integers(0, 2)),
        **dict.fromkeys(["items", "additionalProperties"], inner),
        **dict.fromkeys(["anyOf", "allOf", "prefixItems"], st.lists(inner, min_size=1, max_size=2)),
    }
    pairs = st.one_of(st.tuples(st.just(key), values) for key, values in keywords.items())
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def spellings_of(value):
    """With the members of its objects in every order."""
    if isinstance(value, dict):
        orders = permutations(value.items())
        ways = ([[f'"{k}": {s}' for s in spellings_of(v)] for k, v in order] for order in orders)
        return [f"{{{', '.join(parts)}}}" for way in ways for parts in product(*way)]
    if isinstance(value, list):
        return [f"[{', '.join(parts)}]" for parts in product(*map(spellings_of, value))]
    return [json.dumps(value)]


@settings(max_examples=150)
@given(st.recursive(st.booleans(), schemas_of, max_leaves=6), st.lists(VALUES, min_size=8))
def test_a_grammar_agrees_with_a_validator(inner, values):
    schema = {"anyOf": [inner, {"const": "so that some value fits"}]}
    answer, oracle = answer_to(schema), jsonschema.Draft202012Validator(schema)
    for value in values:
        assert any(map(answer.allows, spellings_of(value))) == oracle.is_valid(value), value


def test_json_object_allows_any_object_and_nothing_else():
    answer, rng = Answer(response_format={"type": "json_object"}), random.Random(0)
    assert all(isinstance(json.loads(answer.walk(rng)), dict) for _ in range(20))
    assert not any(map(answer.allows, ["[]", "1", "{", "{} ", "{}{}", "```json\n{}\n```"]))


@pytest.mark.parametrize("options", [{}, {"x-guidance": {"whitespace_pattern": r"\s+"}}])
def test_whitespace_are_bounded_whatever_the_schema_asks(options):
    answer, text = answer_to({"type": "object"} | options), '{"":[1,{}],"":null}'
    assert answer.allows(json.dumps({"a": {"b": [1, {"c": 2}]}}, indent=4))
    for blanks in " " * 34, "\n" * 3, "\n" + "\t" * 33, " \n ":
        for at in range(len(text) + 1):
            if text[:at].count('"') % 2 == 0:
                assert not answer.allows(text[:at] + blanks + text[at:])


def test_keywords_are_told_from_names_data_and_annotations():
    schema = closed(**{"not": {"const": {"$ref": "x", "if": 1}}}) | {"examples": [{"not": 1}]}
    assert answer_to(schema).allows('{"not": {"$ref": "x", "if": 1}}')


def test_a_ref_may_point_anywhere_in_the_schema():
    refs = {"a": "#/definitions/x~1y%20z", "b": "#/properties/a", "c": "#/definitions/list/0"}
    definitions = {"x/y z": {"const": 1}, "list": [{"const": 2}], "unused": {"not": {}}}
    schema = closed(**{name: {"$ref": ref} for name, ref in refs.items()})
    assert answer_to(schema | {"definitions": definitions}).allows('{"a":1,"b":1,"c":2}')


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"not": {}}, "no value satisfies it"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value satisfies it"),
        ({"$ref": "other.json"}, "'other.json'"),
        ({"$ref": "#/$defs/gone"}, "points at nothing"),
        (closed(a={"allOf": [{"$ref": "#/properties/a"}]}), "leads to itself"),
        (closed(a={"maxLength": "3"}), "'maxLength'"),
        (closed(a={"type": "text"}), "'type'"),
        (STRING | {"pattern": "(a"}, "regex"),
        ({"enum": [float("nan")]}, "not JSON"),
        ({"const": b"bytes"}, "not JSON"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_cause(schema, named):
    assert named in refusal_of(schema)


@pytest.mark.parametrize("limit", OVER_A_LIMIT)
def test_each_limit_names_itself(limit):
    assert limit in refusal_of(OVER_A_LIMIT[limit])


def test_the_deepest_schemas_that_are_allowed_compile():
    for schema in nested(63), chain(500, lambda ref: ref), chain(250, lambda ref: closed(a=ref)):
        answer_to(schema).guide()


def test_the_tools_of_a_request_share_their_limits(monkeypatch):
    with pytest.raises(RequestError, match="tools has more than 20,000 values"):
        Answer(tools=[tool(f"f{n}", many(100)) for n in range(101)])
    monkeypatch.setattr(limits, "MAX_COMPILING_S", 0.001)
    with pytest.raises(RequestError, match=r"tools has .* more than 0\.001 s to compile"):
        Answer(tools=[tool(f"f{n}", many(50)) for n in range(100)])


def megabytes_for_costly_requests():
    requests = list(costly_requests())
    compile_or_refuse({"response_format": {"type": "json_object"}})
    before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for fields in requests:
        compile_or_refuse(fields)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb) >> 10


def test_a_schema_that_would_blow_up_takes_little_memory():
    """benchmarks/schemas.py shows how long they take."""
    # A fork has its own peak of memory, and may crash or hang alone.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(megabytes_for_costly_requests).get(timeout=60) < 200


KEYWORDS = st.sampled_from(
    [
        *("type", "enum", "const", "$ref", "$defs", "allOf", "anyOf", "oneOf", "items"),
        *("prefixItems", "properties", "patternProperties", "additionalProperties", "required"),
        *("minimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "pattern"),
        *("format", "minItems", "maxItems", "minProperties", "a", "\ud800"),
    ]
)
ODD_VALUES = st.sampled_from(
    [
        *(None, True, False, 0, -1, 3, 0.5, 1e-320, 2**53, 2**64, 10**400),
        *(float("nan"), float("inf"), "", "a", "\ud800", "\x00", "(", "{1}", "a{99999999999}"),
        *("object", "string", "array", "integer", "date", "#", "#/", "#/$defs/a", "#/anyOf/0"),
    ]
)
ODD_JSON = st.recursive(
    ODD_VALUES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200)
@given(st.dictionaries(KEYWORDS, ODD_JSON, max_size=3), st.booleans())
def test_an_odd_schema_raises_nothing_but_a_request_error(schema, is_strict):
    tools = [tool("f", schema, is_strict), tool("g", closed(a=schema), is_strict)]
    for fields in {"response_format": json_format(schema)}, {"tools": tools}:
        try:
            Answer(TEMPLATES["pythonic"], **fields).guide()
        except RequestError as error:
            assert len(str(error).encode()) < 1000
