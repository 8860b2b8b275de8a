"""What the target is asked: about a folder of pictures, from JSON Lines, or built in."""

import hashlib
import json
import random
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from eyrie.cluster.errors import RequestError, StartupError, suggest
from eyrie.deploy.chat_schema import ChatMessage, TextPart
from eyrie.deploy.image_schema import ImagePart, ImageUrl
from eyrie.deploy.data_urls import to_data_url
from eyrie.deploy.schema import ChatBody
from eyrie.deploy.training.chats import built_in_chats
from eyrie.deploy.training.questions import QUESTIONS
from eyrie.models.errors import first_line
from eyrie.models.pictures import SUFFIXES

_HOLD_OUT_ONE_IN = 25

# What is read of a line. A key that is not in a conversation's identity must not sway its answers.
_PART = {"type": None, "text": None, "image_url": {"url": None}}
_MESSAGE = {"role": None, "content": _PART}
_RECORD = {"messages": _MESSAGE, "mm_processor_kwargs": None}

Skip = Callable[[str, str], None]  # is told what cannot be used, and why


@dataclass(frozen=True, slots=True)
class Conversation:
    """Small, however large its text and pictures: they are read when its turn comes."""

    origin: str  # where to find it, for a message
    subject: str  # those about one picture are answered together, and held out together
    identity: tuple[str, ...]  # changes if its content does
    read: Callable[[], list[ChatMessage]]
    image_settings: Mapping[str, Any] = field(default_factory=dict)
    is_held_out: bool = False  # answered greedily, and used only to judge the drafter


def find_conversations(data: Path | None, per_picture: int, skip: Skip) -> list[Conversation]:
    """Shuffled by subject, so that a run which is cut short has seen a fair sample."""
    if data is None:
        found = _built_in()
    elif data.is_dir():
        found = _about_pictures(data, per_picture, skip)
    elif data.is_file():
        found = _from_lines(data, skip)
    else:
        raise StartupError(f"--data {data} is neither a folder nor a file")
    distinct: dict[object, Conversation] = {}
    for conversation in found:
        key = (conversation.identity, json.dumps(conversation.image_settings))
        distinct.setdefault(key, conversation)
    conversations = list(distinct.values())
    subjects = {conversation.subject for conversation in conversations}
    if len(subjects) < 2:
        raise StartupError(
            f"--data {data} holds {len(subjects)} usable pictures or conversations; "
            "at least 2 are needed"
        )
    # By content, so that what is held out stays so when the data grows.
    held_out = {subject for subject in subjects if int(subject, 16) % _HOLD_OUT_ONE_IN == 0}
    held_out = held_out - {max(subjects)} or {min(subjects)}
    first = min(held_out)  # so that even the shortest run can be judged
    conversations.sort(key=lambda c: (c.subject != first, c.subject))
    return [replace(c, is_held_out=c.subject in held_out) for c in conversations]


def _built_in() -> Iterator[Conversation]:
    def read(turns: Sequence[str]) -> list[ChatMessage]:
        pairs = (("user", turn) for turn in turns)
        messages = [
            {"role": r, "content": c} for pair in pairs for r, c in (pair, ("assistant", ""))
        ]
        return ChatBody.parse({"messages": messages}).messages

    for turns in built_in_chats():
        subject = _digest(turns[0].encode())
        yield Conversation(repr(turns[0]), subject, tuple(turns), partial(read, turns))


def _about_pictures(folder: Path, per_picture: int, skip: Skip) -> Iterator[Conversation]:
    def read(picture: Path, question: str) -> list[ChatMessage]:
        image = ImagePart(
            type="image_url", image_url=ImageUrl(url=to_data_url(picture.read_bytes()))
        )
        return [ChatMessage(role="user", content=[image, TextPart(type="text", text=question)])]

    if per_picture > len(QUESTIONS):
        raise StartupError(f"--questions is {per_picture}, but only {len(QUESTIONS)} are built in")
    for picture in sorted(folder.rglob("*")):
        if picture.suffix.lower() not in SUFFIXES or picture.is_dir():
            continue
        origin = repr(str(picture))
        try:
            if not (picture.is_file() and picture.stat().st_size):
                raise OSError("it is empty, or leads to no file")
            content = _digest(picture.read_bytes())
        except OSError as error:
            skip(origin, str(error))
            continue
        for question in random.Random(content).sample(QUESTIONS, per_picture):
            yield Conversation(
                origin, content, (content, question), partial(read, picture, question)
            )


def _from_lines(path: Path, skip: Skip) -> Iterator[Conversation]:
    def read(offset: int) -> list[ChatMessage]:
        with _open_text(path) as file:
            file.seek(offset)
            return _parse_line(file.readline(), path.parent)[0]

    with _open_text(path) as file:
        end = 0
        for number, line in enumerate(iter(file.readline, ""), 1):
            offset, end = end, file.tell()
            if not line.removeprefix("\ufeff").strip():
                continue
            origin = f"line {number} of {str(path)!r}"
            try:
                messages, image_settings = _parse_line(line, path.parent)
                identity = _identify(messages)
                subject = next((_digest(i.url.encode()) for i in _images(messages)), identity)
            except (RequestError, OSError, ValueError, RecursionError) as error:
                skip(origin, first_line(error))
                continue
            yield Conversation(origin, subject, (identity,), partial(read, offset), image_settings)


def _open_text(path: Path) -> TextIO:
    """Bytes that are no text spoil only their own line."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE)  # as PowerShell writes
    if is_utf16:
        return path.open(encoding="utf-16", errors="backslashreplace", newline="\n")
    return path.open(encoding="utf-8", errors="surrogateescape", newline="\n")


def _parse_line(line: str, folder: Path) -> tuple[list[ChatMessage], dict[str, Any]]:
    """Its messages, with their pictures as data URLs, and its image settings."""
    try:
        record = json.loads(line.encode(errors="surrogateescape").decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"it is not JSON in UTF-8: {error}") from None
    record = _pick(record, _RECORD)
    if not isinstance(record, dict) or "messages" not in record:
        raise ValueError('it is not an object with "messages"')
    messages = ChatBody.parse({"messages": record["messages"]}).messages
    if not any(message.role == "user" for message in messages):
        raise ValueError("it has no user message")
    image_settings = record.get("mm_processor_kwargs") or {}
    if not isinstance(image_settings, dict):
        raise ValueError("mm_processor_kwargs is not an object")
    for image in _images(messages):
        if image.url.lower().startswith(("http://", "https://")):
            raise ValueError("links are not fetched; give a picture's path or a data URL")
        if not image.url.lower().startswith("data:"):
            picture = folder / image.url.removeprefix("file://")
            if not picture.is_file():
                raise ValueError(f"there is no file {str(picture)[:300]!r}")
            image.url = to_data_url(picture.read_bytes())
    return messages, image_settings


def _pick(value: Any, keys: Mapping[str, Any] | None) -> Any:
    """Only these keys, at every depth. Another is passed over, unless it misspells one of them."""
    if keys and isinstance(value, list):
        return [_pick(item, keys) for item in value]
    if not (keys and isinstance(value, dict)):
        return value
    if keys is _MESSAGE and value.get("tool_calls"):
        raise ValueError("tool calls are not supported in training data")
    absent = keys.keys() - value.keys()
    if keys is _PART and value.keys() & {"text", "image_url"}:
        absent &= {"type"}  # a part needs only one of the other two
    for key in value:
        if key not in keys and (hint := suggest(key, absent)):
            raise ValueError(f"{key[:64]!r} is not a known key{hint}")
    return {key: _pick(value[key], inner) for key, inner in keys.items() if key in value}


def _identify(messages: Sequence[ChatMessage]) -> str:
    """Stored answers are named for this, so not a byte of it may change, the null included."""

    def spell(part: TextPart | ImagePart) -> dict[str, Any]:
        if isinstance(part, TextPart):
            return {"type": "text", "text": part.text}
        return {"type": "image_url", "image_url": {"url": part.image_url.url}}

    asked = (
        {"role": message.role, "content": list(map(spell, message.content)), "tool_calls": None}
        for message in messages
        if message.role != "assistant"
    )
    texts = (json.dumps(each, ensure_ascii=False, separators=(",", ":")) for each in asked)
    return _digest("".join(texts).encode())


def _images(messages: Sequence[ChatMessage]) -> list[ImageUrl]:
    parts = (part for message in messages for part in message.content)
    return [part.image_url for part in parts if isinstance(part, ImagePart)]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
