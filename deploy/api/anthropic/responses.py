"""Formats the engine's outputs as Anthropic's message, and as its server-sent events."""

import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import groupby

import msgspec
from pydantic_core import from_json

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.api.protocol.anthropic_errors import anthropic_error_body, anthropic_event
from eyrie.deploy.engine.replies import ChoiceOutput, Usage
from eyrie.deploy.engine.request import GenerationParams
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.parsers.events import Event, ReasoningDelta, TextDelta, ToolCall

_SIGNATURE = "unsigned"  # clients need one to keep a thinking block, and nothing here checks it


class MessageFormatter:
    """Formats the outputs of one request."""

    def __init__(self, request_id: str, model: str, params: GenerationParams) -> None:
        self._id, self._model, self._max_tokens = f"msg_{request_id}", model, params.max_tokens

    async def complete_body(self, outputs: AsyncGenerator[ChoiceOutput, None]) -> bytes:
        events: list[Event] = []
        async with aclosing(outputs):
            async for output in outputs:
                events += output.events
        content = [_whole_block(list(run)) for _, run in groupby(events, _block_key)]
        return msgspec.json.encode(self._message(content, output.usage) | self._ending(output))

    async def events(
        self, outputs: AsyncGenerator[ChoiceOutput, None]
    ) -> AsyncGenerator[bytes, None]:
        """Server-sent events. A stream that fails ends with an error, and without message_stop."""
        blocks, has_started = _BlockStream(), False
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    # The message waits for its first token, when the cache's share is known.
                    events = [] if has_started else [self._start(output.usage)]
                    has_started = True
                    for event in output.events:
                        events += blocks.add(event)
                    if output.finish_reason:
                        events += *blocks.close(), *self._stop(output)
                    if events:
                        yield b"".join(map(anthropic_event, events))
        except EyrieError as error:
            yield anthropic_event(anthropic_error_body(error))

    def _message(self, content: list[JsonObject], usage: Usage) -> JsonObject:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _start(self, usage: Usage) -> JsonObject:
        return {"type": "message_start", "message": self._message([], usage)}

    def _stop(self, last: ChoiceOutput) -> Iterator[JsonObject]:
        yield {"type": "message_delta", "delta": self._ending(last), "usage": _usage(last.usage)}
        yield {"type": "message_stop"}

    def _ending(self, last: ChoiceOutput) -> JsonObject:
        if last.stop_string is not None:
            reason = "stop_sequence"
        elif last.finish_reason == "length":
            is_at_limit = last.usage.completion_tokens == self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        else:
            reason = "tool_use" if last.finish_reason == "tool_calls" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_string}


class _BlockStream:
    """Turns each run of text, of reasoning or of one call's events into a numbered block."""

    def __init__(self) -> None:
        self._index = -1
        self._opener: Event | None = None  # the first event of the open block

    def add(self, event: Event) -> Iterator[JsonObject]:
        if self._opener is None or _block_key(event) != _block_key(self._opener):
            yield from self.close()
            self._index, self._opener = self._index + 1, event
            yield self._event("start", content_block=_block(event, ""))
        yield self._event("delta", delta=_delta(event))

    def close(self) -> Iterator[JsonObject]:
        if isinstance(self._opener, ReasoningDelta):
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        if self._opener is not None:
            yield self._event("stop")

    def _event(self, kind: str, **fields: JsonObject) -> JsonObject:
        return {"type": f"content_block_{kind}", "index": self._index, **fields}


def _block_key(event: Event) -> int | type:
    """Neighbours with equal keys belong to one block."""
    return event.index if isinstance(event, ToolCall) else type(event)


def _whole_block(run: Sequence[Event]) -> JsonObject:
    written = "".join(e.arguments if isinstance(e, ToolCall) else e.text for e in run)
    signature = {"signature": _SIGNATURE} if isinstance(run[0], ReasoningDelta) else {}
    return _block(run[0], written) | signature


def _block(opener: Event, written: str) -> JsonObject:
    match opener:
        case TextDelta():
            return {"type": "text", "text": written}
        case ReasoningDelta():
            return {"type": "thinking", "thinking": written, "signature": ""}
        case ToolCall(id=call_id, name=name):
            return {"type": "tool_use", "id": call_id, "name": name, "input": _input(written)}


def _delta(event: Event) -> JsonObject:
    match event:
        case TextDelta(text):
            return {"type": "text_delta", "text": text}
        case ReasoningDelta(text):
            return {"type": "thinking_delta", "thinking": text}
        case ToolCall(arguments=arguments):
            return {"type": "input_json_delta", "partial_json": arguments}


def _input(arguments: str) -> object:
    """A call that was cut short keeps its finished values, as the SDK reads it from a stream."""
    with suppress(ValueError, RecursionError):
        json.loads(arguments)
        return msgspec.Raw(arguments)  # the model's own digits, which a float could round
    with suppress(ValueError):
        return from_json(arguments, allow_partial=True)
    return {}


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
