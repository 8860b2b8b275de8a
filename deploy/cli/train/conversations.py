"""The training prompts: about a folder of images, from a data file, or built in."""

import hashlib
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from eyrie.cluster.errors import RequestError, StartupError
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.api.protocol.image_parts import ImagePart, ImageUrl
from eyrie.deploy.api.protocol.messages import ChatMessage, Part, TextPart, Tool
from eyrie.deploy.cli.train.built_in_chats import built_in_chats
from eyrie.deploy.cli.train.formats import as_chat_request
from eyrie.deploy.cli.train.questions import QUESTIONS
from eyrie.deploy.cli.train.record_images import as_url
from eyrie.deploy.cli.train.records import Record, find_records
from eyrie.deploy.media.urls import to_data_url
from eyrie.models.errors import first_line
from eyrie.models.media.decode import SUFFIXES

_HOLD_OUT_ONE_IN = 25

Skip = Callable[[str, str], None]  # is told what cannot be used, and why


@dataclass(frozen=True, slots=True)
class TrainingConversation:
    """It holds no text or images. `read` loads them when they are needed."""

    origin: str  # where the data has it, for error messages
    subject: str  # conversations about one image are recorded together, and held out together
    identity: tuple[str, ...]  # changes if the content does
    read: Callable[[], list[ChatMessage]]
    image_settings: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    is_held_out: bool = False  # completed greedily, and used only to evaluate the drafter


def find_conversations(data: Path | None, per_image: int, skip: Skip) -> list[TrainingConversation]:
    """Shuffled by subject, so that a run which is cut short has seen a fair sample."""
    if data is None:
        found = _built_in()
    elif data.is_dir():
        found = _about_images(data, per_image, skip)
    elif data.is_file():
        found = _from_file(data, skip)
    else:
        raise StartupError(f"--data {data} is neither a folder nor a file")
    distinct: dict[object, TrainingConversation] = {}
    for conversation in found:
        key = (conversation.identity, json.dumps(conversation.image_settings))
        distinct.setdefault(key, conversation)
    conversations = list(distinct.values())
    subjects = {conversation.subject for conversation in conversations}
    if len(subjects) < 2:
        raise StartupError(
            f"--data {data} holds {len(subjects)} usable images or conversations; "
            "at least 2 are needed"
        )
    # Subjects are held out by their content, so that they stay held out when the data grows.
    held_out = {subject for subject in subjects if int(subject, 16) % _HOLD_OUT_ONE_IN == 0}
    held_out = held_out - {max(subjects)} or {min(subjects)}
    first = min(held_out)  # recorded first, so that even the shortest run can be evaluated
    conversations.sort(key=lambda c: (c.subject != first, c.subject))
    return [replace(c, is_held_out=c.subject in held_out) for c in conversations]


def _built_in() -> Iterator[TrainingConversation]:
    def read(turns: Sequence[str]) -> list[ChatMessage]:
        pairs = (("user", turn) for turn in turns)
        messages = [
            {"role": r, "content": c} for pair in pairs for r, c in (pair, ("assistant", ""))
        ]
        return ChatBody.parse({"messages": messages}).messages

    for turns in built_in_chats():
        subject = _digest(turns[0].encode())
        yield TrainingConversation(repr(turns[0]), subject, tuple(turns), partial(read, turns))


def _about_images(folder: Path, per_image: int, skip: Skip) -> Iterator[TrainingConversation]:
    def read(file: Path, question: str) -> list[ChatMessage]:
        image = ImagePart(type="image_url", image_url=ImageUrl(url=to_data_url(file.read_bytes())))
        return [ChatMessage(role="user", content=[image, TextPart(type="text", text=question)])]

    if per_image > len(QUESTIONS):
        raise StartupError(f"--questions is {per_image}, but only {len(QUESTIONS)} are built in")
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() not in SUFFIXES or file.is_dir():
            continue
        origin = repr(str(file))
        try:
            if not (file.is_file() and file.stat().st_size):
                raise OSError("it is empty, or leads to no file")
            content = _digest(file.read_bytes())
        except OSError as error:
            skip(origin, str(error))
            continue
        for question in random.Random(content).sample(QUESTIONS, per_image):
            yield TrainingConversation(
                origin, content, (content, question), partial(read, file, question)
            )


def _from_file(path: Path, skip: Skip) -> Iterator[TrainingConversation]:
    def read(record: Record) -> list[ChatMessage]:
        return _parse(record, path.parent)[0].messages

    for record in find_records(path):
        try:
            body, image_settings = _parse(record, path.parent)
            identity = _identify(body)
            urls = (image.url for image in _images(body.messages))
            subject = next((_digest(url.encode()) for url in urls), identity)
        except (RequestError, OSError, ValueError, RecursionError) as error:
            skip(record.origin, first_line(error))
            continue
        yield TrainingConversation(
            record.origin, subject, (identity,), partial(read, record), image_settings, body.tools
        )


def _parse(record: Record, folder: Path) -> tuple[ChatBody, dict[str, Any]]:
    """The record's request, with the files that it names as data URLs, and its image settings."""
    fields = record.load()
    if not isinstance(fields, dict):
        raise ValueError('it is not an object with "messages"')
    body = ChatBody.parse(as_chat_request(fields))
    if not any(message.role == "user" for message in body.messages):
        raise ValueError("it has no user message")
    if not all(isinstance(p, TextPart | ImagePart) for m in body.messages for p in m.content):
        raise ValueError("it has a file or a video, but only text and images are supported")
    image_settings = fields.get("mm_processor_kwargs") or {}
    if not isinstance(image_settings, dict):
        raise ValueError("mm_processor_kwargs is not an object")
    for image in _images(body.messages):
        image.url = as_url(image.url, folder)
    return body, image_settings


def _identify(body: ChatBody) -> str:
    """A digest of the conversation.

    It is part of the features' file names, and so of their format.
    """

    def spell(part: Part) -> dict[str, Any]:
        if isinstance(part, ImagePart):
            return {"type": "image_url", "image_url": {"url": part.image_url.url}}
        assert isinstance(part, TextPart)
        return {"type": "text", "text": part.text}

    asked = [
        {
            "role": message.role,
            "content": list(map(spell, message.content)),
            "tool_calls": [[c.function.name, c.function.arguments] for c in message.tool_calls]
            or None,
        }
        for message in body.messages
        if message.role != "assistant" or message.tool_calls
    ]
    tools = [[t.function.name, t.function.description, t.function.parameters] for t in body.tools]
    texts = (json.dumps(x, ensure_ascii=False, separators=(",", ":")) for x in (*asked, *tools))
    return _digest("".join(texts).encode())


def _images(messages: Sequence[ChatMessage]) -> list[ImageUrl]:
    parts = (part for message in messages for part in message.content)
    return [part.image_url for part in parts if isinstance(part, ImagePart)]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
