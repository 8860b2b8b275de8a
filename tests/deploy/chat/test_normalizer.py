"""Conversations that a chat template would refuse, or drop a part of."""

import json
import re
from functools import cache
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyrie.deploy.chat.normalizer import MessageNormalizer
from eyrie.deploy.chat.template import ChatTemplate
from eyrie.deploy.chat.template_message import Call, TemplateMessage
from tests.kit import templates
from tests.kit.templates import (
    IMAGE,
    TOOL,
    Prompter,
    assistant,
    call,
    calling,
    message,
    result,
    system,
    user,
)

S, T, Q, U, A = system("S"), system("T"), user("Q"), user("U"), assistant("A")


@cache
def prompter(name):
    return Prompter(getattr(templates, name))


def test_the_developer_is_the_system_unless_the_template_knows_the_role():
    conversation = message("developer", "D"), Q
    assert prompter("PLAIN").text(*conversation) == "[system|D][user|Q]"
    assert prompter("ALTERNATING").text(*conversation) == "[user|D\n\nQ]"
    assert "[dev|D]" in prompter("THOROUGH").text(*conversation)


@pytest.mark.parametrize(
    ("name", "conversation", "expected"),
    [
        ("PLAIN", [S, T, Q, U, A, A, S], "[system|S][system|T][user|Q][user|U]{0}{0}[system|S]"),
        ("FUSSY", [S, T, Q, S], "[system|S][system|T][user|Q][system|S]"),
        ("STRICT", [S, Q, A, U], "[user|Q]{0}[user|S\n\nU]"),
    ],
)
def test_a_conversation_that_the_template_takes_is_left_as_it_is(name, conversation, expected):
    assert prompter(name).text(*conversation) == expected.format("[assistant|A]")


@pytest.mark.parametrize(
    ("name", "conversation", "expected"),
    [
        ("ALTERNATING", [S, Q], "[user|S\n\nQ]"),
        ("OPENING_SYSTEM", [S, T, Q], "[system|S\n\nT][user|Q]"),
        ("OPENING_SYSTEM", [S, Q, A, T, U], "[system|S][user|Q][assistant|A][user|T\n\nU]"),
        ("FUSSY", [Q, A, S], "[user|Q][assistant|A][user|S]"),
        ("STRICT", [S, Q, A], "[user|S\n\nQ][assistant|A]"),
        ("STRICT", [S], "[user|S]"),
    ],
)
def test_a_system_message_goes_where_the_template_will_write_it(name, conversation, expected):
    assert prompter(name).text(*conversation) == expected


@pytest.mark.parametrize(
    ("name", "conversation", "expected"),
    [
        ("ALTERNATING", [user(IMAGE), Q, A, A], "[user|<image>\n\nQ][assistant|A\n\nA]"),
        ("STRICT", [S, A, Q], "[user|][assistant|A][user|S\n\nQ]"),
        ("FUSSY", [Q, assistant(), U], "[user|Q][user|U]"),
    ],
    ids=["repeats", "greeting", "empty answer"],
)
def test_turns_are_put_in_the_order_that_the_template_demands(name, conversation, expected):
    assert prompter(name).text(*conversation) == expected


@pytest.mark.parametrize("opening", [[], [S]])
def test_a_template_without_tools_has_them_described_in_the_system_message(opening):
    text = prompter("OPENING_SYSTEM").text(*opening, Q, tools=[TOOL])
    assert text.startswith("[system|" + "S\n\n" * len(opening) + "You can call these tools")
    assert f"<tools>\n{json.dumps(TOOL)}\n</tools>" in text
    assert text.endswith("][user|Q]")


def test_a_template_without_tools_has_calls_and_results_written_out():
    conversation = Q, calling(1, 2, remark="Hm"), result(1), result(2, IMAGE), U
    assert prompter("ALTERNATING").text(*conversation) == (
        "[user|Q][assistant|Hm\n"
        '<tool_call>\n{"name": "look", "arguments": {"n": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "look", "arguments": {"n": 2}}\n</tool_call>]'
        "[user|<tool_response>\nR1\n</tool_response>\n\n"
        "<tool_response>\n<image>\n</tool_response>\n\nU]"
    )


def test_parallel_calls_are_each_followed_by_their_own_result():
    assert prompter("SINGLE_CALL").text(Q, calling(1, 2), result(2), result(1)) == (
        '[user|Q][assistant|({"n": 1})][tool|R1][assistant|({"n": 2})][tool|R2]'
    )


def test_a_remark_beside_a_call_gets_a_turn_of_its_own():
    assert prompter("SINGLE_CALL").text(Q, calling(1, remark="Hm"), result(1), A) == (
        '[user|Q][assistant|Hm][assistant|({"n": 1})][tool|R1][assistant|A]'
    )


CALLED = '[user|Q][assistant|({"n": 1})#call00001][tool|R1#call00001]'


def test_a_remark_joins_the_answer_where_a_question_may_have_only_one():
    text = prompter("STRICT").text(Q, calling(1, remark="Hm"), result(1), A, U)
    assert text == CALLED + "[assistant|Hm\n\nA][user|U]"


def test_a_question_may_follow_a_result_at_once():
    assert prompter("STRICT").text(Q, calling(1), result(1), U) == CALLED + "[assistant|][user|U]"


def test_ids_are_shortened_the_same_way_each_time_and_still_pair_calls_with_results():
    ids = ["call_" + "x" * 24 + "1", "call_" + "x" * 24 + "2"]
    results = [message("tool", "R", tool_call_id=each) for each in reversed(ids)]
    conversation = Q, assistant(tool_calls=[call(each, "{}") for each in ids]), *results
    text = prompter("STRICT").text(*conversation)
    first, second, *answered = re.findall(r"#([a-z0-9]{9})\b", text)
    assert first != second
    assert answered == [second, first]
    assert Prompter(templates.STRICT).text(*conversation) == text


def test_an_image_is_kept_out_of_the_question_that_the_tools_are_written_into():
    text = prompter("SINGLE_CALL").text(S, user(IMAGE, "Q"), tools=[TOOL])
    assert text == "[system|S][user|1 tools ][user|<image>Q]"
    assert prompter("SINGLE_CALL").text(user(IMAGE, "Q")) == "[user|<image>Q]"


def test_an_image_follows_its_result_if_the_template_cannot_write_it_there():
    conversation = Q, calling(1), result(1, "R", IMAGE)
    assert prompter("SINGLE_CALL").text(*conversation).endswith("[tool|R][user|<image>]")
    assert "[tool|call00001R<image>]" in prompter("THOROUGH").text(*conversation)


def test_a_result_keeps_its_text_where_the_template_drops_a_list_of_parts():
    assert (
        prompter("BLOCKS")
        .text(Q, calling(1), result(1, "R", IMAGE))
        .endswith(
            "<|message_tool|>look<|content_text|>R<|end_message|>"
            "<|message_user|><|content_image|><|unused_200054|><|end_message|><|message_model|>"
        )
    )


def test_no_image_is_moved_past_another():
    """They are matched to their markers by order. Here, each one's text names it."""
    normalizer = MessageNormalizer(ChatTemplate(templates.STRICT, {}, takes_parts=True))
    roles = "system", "user", "assistant", "user", "assistant"
    turns = [TemplateMessage(role, (None, str(number))) for number, role in enumerate(roles)]
    turns[-1:] = (
        TemplateMessage("assistant", calls=(Call("1", "f", {}),)),
        TemplateMessage("tool", (None, "4")),
    )
    texts = (part for turn in normalizer.normalize(turns, []) for part in turn.parts if part)
    assert "".join(texts).replace("\n", "") == "01234"


STEPS = ["system", "developer", "user", "image", "assistant", "call", "calls", "remark", "shot"]


@pytest.mark.parametrize(
    "name", ["PLAIN", "THOROUGH", "ALTERNATING", "OPENING_SYSTEM", "SINGLE_CALL", "STRICT"]
)
@settings(max_examples=150)
@given(
    st.sampled_from([[], ["system"], ["developer"], ["assistant"], ["system", "assistant"]]),
    st.sampled_from(["user", "image"]),
    st.lists(st.sampled_from(STEPS), max_size=6),
    st.booleans(),
)
def test_any_conversation_is_written_whole(name, opening, question, rest, has_tools):
    numbers, conversation = count(100), []
    for step in *opening, question, *rest:
        first, second = next(numbers), next(numbers)
        conversation += {
            "image": [user(IMAGE, f"X{first}")],
            "call": [calling(first), result(first)],
            "calls": [calling(first, second), result(second), result(first)],
            "remark": [calling(first, remark=f"X{first}"), result(first)],
            "shot": [calling(first), result(first, f"R{first}", IMAGE)],
        }.get(step) or [message(step, f"X{first}")]
    text = prompter(name).text(*conversation, tools=[TOOL] * has_tools)
    sent = json.dumps(conversation).replace("\\", "")
    contents = r'[XR]\d+|"n": \d+'
    assert sorted(re.findall(contents, text)) == sorted(re.findall(contents, sent))
    assert text.count("<image>") == sent.count("an image")


def test_a_remark_stays_before_its_calls_so_that_the_turn_goes_on_after_the_results():
    text = prompter("WITHIN_TURN").text(Q, calling(1, remark="Well"), result(1))
    assert text == '[user|Q][assistant|Well({"n": 1})R1'


def test_a_result_without_its_call_is_not_lost():
    text = prompter("WITHIN_TURN").text(result(1), A, Q)
    assert text == "[user|<tool_response>\nR1\n</tool_response>][assistant|A][user|Q]"
