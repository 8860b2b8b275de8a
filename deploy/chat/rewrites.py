"""The ways to rearrange a conversation. Each keeps all of its text, and its images in order."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from eyrie.deploy.chat.template_message import TemplateMessage, merged


def rewrite(
    turns: list[TemplateMessage],
    is_foreign: Callable[[TemplateMessage], bool],
    translate: Callable[[TemplateMessage], TemplateMessage],
) -> list[TemplateMessage]:
    """A translated turn joins its neighbours of the same role, as roles may have to alternate."""
    result: list[TemplateMessage] = []
    pairs = [(translate(turn), True) if is_foreign(turn) else (turn, False) for turn in turns]
    for _, group in groupby(pairs, key=lambda pair: pair[0].role):
        run, translated = zip(*group, strict=True)
        result += [merged(run)] if any(translated) else run
    return result


def developer_as_system(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    return [replace(turn, role="system") if turn.role == "developer" else turn for turn in turns]


def system_as_user(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    return rewrite(turns, lambda t: t.role == "system", lambda t: replace(t, role="user"))


def system_into_last_question(
    opening: list[TemplateMessage], rest: list[TemplateMessage]
) -> list[TemplateMessage]:
    """Older Mistrals put it there themselves, but only if nothing follows that question."""
    if any(turn.has_image for turn in opening):
        return system_as_user([*opening, *rest])
    last = max(at for at, turn in enumerate(rest) if turn.role == "user")
    return [*rest[:last], *system_as_user([*opening, rest[last]]), *rest[last + 1 :]]


def drop_empty_answers(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    return [turn for turn in turns if not (turn.is_answer and turn.is_empty)] or turns


def merge_repeats(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    result: list[TemplateMessage] = []
    for (_, is_tool_use), group in groupby(turns, key=lambda turn: (turn.role, turn.is_tool_use)):
        run = list(group)
        result += run if is_tool_use or len(run) == 1 else [merged(run)]
    return result


def open_with_question(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """Many applications begin with the assistant's greeting."""
    return _open_with_empty_question(turns, lambda first: first.role == "assistant")


def open_without_image(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """Llama writes the tools into the first question, and takes that to be a string."""
    return _open_with_empty_question(turns, lambda first: first.has_image)


def _open_with_empty_question(
    turns: list[TemplateMessage], is_unfit: Callable[[TemplateMessage], bool]
) -> list[TemplateMessage]:
    at = next((at for at, turn in enumerate(turns) if turn.role != "system"), None)
    if at is None or not is_unfit(turns[at]):
        return turns
    return [*turns[:at], TemplateMessage("user"), *turns[at:]]


def shorten_ids(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    return [
        replace(
            turn,
            calls=tuple(replace(call, id=_short_id(call.id)) for call in turn.calls),
            call_id=_short_id(turn.call_id or "") if turn.role == "tool" else None,
        )
        for turn in turns
    ]


def _short_id(call_id: str) -> str:
    """Nine letters and digits, as Mistral demands. A hash keeps a prompt's prefix cacheable."""
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def set_remarks_apart(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """A remark is what the assistant said in the same turn as its calls."""
    result: list[TemplateMessage] = []
    for turn in turns:
        if turn.calls and any(part is None or part.strip() for part in turn.parts):
            result += replace(turn, calls=()), TemplateMessage(turn.role, calls=turn.calls)
        else:
            result.append(turn)
    return result


def one_answer_per_question(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """All that the assistant said between two questions goes where the last of it is."""
    result: list[TemplateMessage] = []
    for _, group in groupby(turns, key=lambda turn: turn.role in ("user", "system")):
        run = list(group)
        said = {at: turn for at, turn in enumerate(run) if turn.is_answer}
        if said:
            run[max(said)] = merged([*said.values()])
            del said[max(said)]
        result += (turn for at, turn in enumerate(run) if at not in said)
    return result


def answer_before_next_question(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """A question that was met only with calls gets an empty answer."""
    result: list[TemplateMessage] = []
    is_answered = True
    for turn in turns:
        if turn.role == "user" and not is_answered and result[-1].is_tool_use:
            result.append(TemplateMessage("assistant"))
        is_answered = turn.is_answer or (is_answered and turn.role != "user")
        result.append(turn)
    return result


def one_call_at_a_time(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """Each call is followed by its result, since such templates write no ids to pair them by."""
    result: list[TemplateMessage] = []
    for turn, *replies in _with_their_results(turns):
        order = {call.id: number for number, call in enumerate(turn.calls)}
        replies.sort(key=lambda reply: order.get(reply.call_id or "", len(order)))
        result += replace(turn, calls=turn.calls[:1]), *replies[:1]
        for number, call in enumerate(turn.calls[1:], 1):
            result += TemplateMessage(turn.role, calls=(call,)), *replies[number : number + 1]
        result += replies[max(1, len(turn.calls)) :]
    return result


def _with_their_results(turns: list[TemplateMessage]) -> list[list[TemplateMessage]]:
    groups: list[list[TemplateMessage]] = []
    for turn in turns:
        if turn.role == "tool" and groups:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return groups


def images_after_results(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """The images that tools returned follow in a turn of the user's."""
    result: list[TemplateMessage] = []
    for is_result, group in groupby(turns, key=lambda turn: turn.role == "tool"):
        run = list(group)
        images = tuple(part for turn in run for part in turn.parts if part is None)
        if is_result and images:
            run = [replace(turn, parts=("".join(filter(None, turn.parts)),)) for turn in run]
            run.append(TemplateMessage("user", images))
        result += run
    return result
