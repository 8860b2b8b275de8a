"""The ways to rearrange a conversation. Each keeps all of its text, and its images in order."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from eyrie.deploy.chat.template_message import TemplateMessage, merged


def rewrite(
    messages: list[TemplateMessage],
    is_foreign: Callable[[TemplateMessage], bool],
    translate: Callable[[TemplateMessage], TemplateMessage],
) -> list[TemplateMessage]:
    """Translate some messages.

    Each joins its neighbours of the same role, as roles may alternate.
    """
    result: list[TemplateMessage] = []
    pairs = [
        (translate(message), True) if is_foreign(message) else (message, False)
        for message in messages
    ]
    for _, group in groupby(pairs, key=lambda pair: pair[0].role):
        run, translated = zip(*group, strict=True)
        result += [merged(run)] if any(translated) else run
    return result


def developer_as_system(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    return [
        replace(message, role="system") if message.role == "developer" else message
        for message in messages
    ]


def system_as_user(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    return rewrite(messages, lambda t: t.role == "system", lambda t: replace(t, role="user"))


def system_into_last_user_message(
    opening: list[TemplateMessage], rest: list[TemplateMessage]
) -> list[TemplateMessage]:
    """Older Mistral templates put it there themselves, but only if no message follows."""
    if any(message.has_image for message in opening):
        return system_as_user([*opening, *rest])
    last = max(at for at, message in enumerate(rest) if message.role == "user")
    return [*rest[:last], *system_as_user([*opening, rest[last]]), *rest[last + 1 :]]


def drop_empty_assistant_messages(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    return [
        message for message in messages if not (message.is_assistant_text and message.is_empty)
    ] or messages


def merge_repeats(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    result: list[TemplateMessage] = []
    for (_, is_tool_use), group in groupby(
        messages, key=lambda message: (message.role, message.is_tool_use)
    ):
        run = list(group)
        result += run if is_tool_use or len(run) == 1 else [merged(run)]
    return result


def open_with_user_message(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Many applications begin with the assistant's greeting."""
    return _open_with_empty_user_message(messages, lambda first: first.role == "assistant")


def open_without_image(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Llama writes the tools into the first user message, and expects that to be a string."""
    return _open_with_empty_user_message(messages, lambda first: first.has_image)


def _open_with_empty_user_message(
    messages: list[TemplateMessage], is_unfit: Callable[[TemplateMessage], bool]
) -> list[TemplateMessage]:
    at = next((at for at, message in enumerate(messages) if message.role != "system"), None)
    if at is None or not is_unfit(messages[at]):
        return messages
    return [*messages[:at], TemplateMessage("user"), *messages[at:]]


def shorten_ids(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    return [
        replace(
            message,
            calls=tuple(replace(call, id=_short_id(call.id)) for call in message.calls),
            call_id=_short_id(message.call_id or "") if message.role == "tool" else None,
        )
        for message in messages
    ]


def _short_id(call_id: str) -> str:
    """Nine letters and digits, as Mistral demands. A hash keeps a prompt's prefix cacheable."""
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def split_text_from_calls(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """An assistant's message that has both text and calls becomes two messages."""
    result: list[TemplateMessage] = []
    for message in messages:
        if message.calls and any(part is None or part.strip() for part in message.parts):
            result += replace(message, calls=()), TemplateMessage(message.role, calls=message.calls)
        else:
            result.append(message)
    return result


def merge_assistant_text(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """All the assistant's text between two user messages moves to where the last of it is."""
    result: list[TemplateMessage] = []
    for _, group in groupby(messages, key=lambda message: message.role in ("user", "system")):
        run = list(group)
        said = {at: message for at, message in enumerate(run) if message.is_assistant_text}
        if said:
            run[max(said)] = merged([*said.values()])
            del said[max(said)]
        result += (message for at, message in enumerate(run) if at not in said)
    return result


def close_tool_use(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """If only tool use came between two user messages, add an empty assistant's message."""
    result: list[TemplateMessage] = []
    is_answered = True
    for message in messages:
        if message.role == "user" and not is_answered and result[-1].is_tool_use:
            result.append(TemplateMessage("assistant"))
        is_answered = message.is_assistant_text or (is_answered and message.role != "user")
        result.append(message)
    return result


def one_call_at_a_time(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Each call is followed by its result, since such templates write no ids to pair them by."""
    result: list[TemplateMessage] = []
    for message, *replies in _with_their_results(messages):
        order = {call.id: number for number, call in enumerate(message.calls)}
        replies.sort(key=lambda reply: order.get(reply.call_id or "", len(order)))
        result += replace(message, calls=message.calls[:1]), *replies[:1]
        for number, call in enumerate(message.calls[1:], 1):
            result += TemplateMessage(message.role, calls=(call,)), *replies[number : number + 1]
        result += replies[max(1, len(message.calls)) :]
    return result


def _with_their_results(messages: list[TemplateMessage]) -> list[list[TemplateMessage]]:
    groups: list[list[TemplateMessage]] = []
    for message in messages:
        if message.role == "tool" and groups:
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def translate_stray_results(
    messages: list[TemplateMessage], translate: Callable[[TemplateMessage], TemplateMessage]
) -> list[TemplateMessage]:
    """A client that shortens its history may leave results without their calls."""
    result: list[TemplateMessage] = []
    for message in messages:
        is_stray = message.role == "tool" and not (result and result[-1].is_tool_use)
        result.append(translate(message) if is_stray else message)
    return result


def images_after_results(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """The images that tools returned move to a user message after the results."""
    result: list[TemplateMessage] = []
    for is_result, group in groupby(messages, key=lambda message: message.role == "tool"):
        run = list(group)
        images = tuple(part for message in run for part in message.parts if part is None)
        if is_result and images:
            run = [
                replace(message, parts=("".join(filter(None, message.parts)),)) for message in run
            ]
            run.append(TemplateMessage("user", images))
        result += run
    return result
