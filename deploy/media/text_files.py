"""Replaces a text file in a conversation with its text, which any model can read."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.conversation import ContentPart, ImageSource, Message
from eyrie.deploy.media.urls import from_data_url
from eyrie.models.media.kinds import is_pdf


async def inline_text_files(messages: Sequence[Message]) -> Sequence[Message]:
    parts = (part for message in messages for part in message.parts)
    if not any(isinstance(part, ImageSource) and part.may_be_text for part in parts):
        return messages
    return await asyncio.to_thread(
        lambda: [replace(each, parts=list(map(_inline, each.parts))) for each in messages]
    )


def _inline(part: ContentPart) -> ContentPart:
    """A file that is not text is left for the loader to read, or to refuse."""
    if not (isinstance(part, ImageSource) and part.may_be_text):
        return part
    try:
        data = from_data_url(part.url)
        text = "" if is_pdf(data) else data.decode("utf-8-sig")
    except (RequestError, UnicodeDecodeError):
        return part
    # A template may put nothing between two texts.
    return f"{text}\n\n" if text and "\0" not in text else part
