"""Converts OpenAI's messages and tools to those of `chat.conversation`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.protocol.file_parts import FilePart, VideoPart
from eyrie.deploy.api.protocol.image_parts import ImageOptions
from eyrie.deploy.api.protocol.messages import (
    ChatMessage,
    GroupPart,
    MovedPart,
    Part,
    ResultPart,
    TextPart,
    ThoughtPart,
    Tool,
)
from eyrie.deploy.chat.conversation import (
    ContentPart,
    ImageSource,
    MediaKind,
    Message,
    PastToolCall,
    Thought,
    ToolDefinition,
)


def to_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    return [each for number, message in enumerate(messages) for each in _split(message, number)]


def to_tools(tools: Sequence[Tool]) -> list[ToolDefinition]:
    functions = (tool.function for tool in tools)
    return [ToolDefinition(f.name, f.description, f.parameters, f.strict) for f in functions]


def _split(message: ChatMessage, number: int) -> Iterator[Message]:
    """A tool result that was sent as a content part becomes a message of its own."""
    if message.tool_calls and message.role != "assistant":
        raise RequestError(
            f"a {message.role} message has tool_calls, which only an assistant's may have",
            param="messages",
        )
    calls = [PastToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls]
    own = Message(
        message.role, (), calls, message.tool_call_id, message.name, message.reasoning_content
    )
    for call_id, parts in _runs(message.content, f"messages.{number}.content"):
        if call_id is None:
            yield replace(own, parts=parts)
            own = Message(message.role)
        else:
            yield Message("tool", parts, tool_call_id=call_id)


def _runs(content: Sequence[Part], param: str) -> list[tuple[str | None, list[ContentPart]]]:
    """Runs of parts. A run that is a tool result comes with the id of its call."""
    runs: list[tuple[str | None, list[ContentPart]]] = [(None, [])]
    parts = iter(content)
    for index, part in enumerate(parts):
        if isinstance(part, GroupPart):
            own = [_convert(each, f"{param}.{index}") for each in islice(parts, part.num_parts)]
            if isinstance(part, ResultPart):
                runs += (part.call_id, own or [part.text]), (None, [])
            else:
                runs[-1][1].extend(own)
        elif not isinstance(part, MovedPart):
            runs[-1][1].append(_convert(part, f"{param}.{index}"))
    return [run for run in runs if run[1]] or runs


def _convert(part: Part, param: str) -> ContentPart:
    if isinstance(part, ThoughtPart):
        return Thought(part.text)
    if isinstance(part, TextPart):
        return part.text
    if isinstance(part, FilePart):
        source = _source("file", part.file.file_data, part.file, param)
        return replace(source, may_be_text=part.file.may_be_text)
    if isinstance(part, VideoPart):
        return _source("video", part.video_url.url, part.video_url, param)
    return _source("image", part.image_url.url, part.image_url, param)


def _source(kind: MediaKind, url: str, options: ImageOptions, param: str) -> ImageSource:
    return ImageSource(url, param, options.detail == "low", options.pixel_limits, kind)
