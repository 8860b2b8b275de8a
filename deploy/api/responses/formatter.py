"""Formats the engine's outputs as a response, whole or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from itertools import count

import msgspec
from tokenizers import Tokenizer

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.api.protocol.errors import error_body
from eyrie.deploy.api.responses.body import rename_fields
from eyrie.deploy.api.responses.output_items import (
    CustomToolCall,
    Events,
    FunctionCall,
    OutputItem,
    OutputMessage,
    Reasoning,
    Status,
    encode_logprobs,
)
from eyrie.deploy.api.responses.tools import Callee
from eyrie.deploy.engine.replies import ChoiceOutput, Usage
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.parsers.events import Event, ReasoningDelta, TextDelta, ToolCall

Outputs = AsyncGenerator[ChoiceOutput, None]

# Some clients take these for the end of a line.
_ESCAPES = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


class ResponseFormatter:
    """Formats the outputs of one request. The whole response is that of a stream's last event."""

    def __init__(
        self,
        request_id: str,
        model: str,
        echo: JsonObject,
        callees: Mapping[str, Callee],
        tokenizer: Tokenizer,
    ) -> None:
        self._callees, self._tokenizer = callees, tokenizer
        self._items: list[OutputItem] = []
        self._logprobs: list[msgspec.Raw] = []  # of the tokens that no message has yet
        self._sequence_numbers = count()
        self._response: JsonObject = {
            "id": f"resp_{request_id}",
            **echo,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    async def complete_body(self, outputs: Outputs) -> bytes:
        async with aclosing(self._run(outputs)) as steps:
            async for _ in steps:
                pass
        return msgspec.json.encode(self._describe())

    async def events(self, outputs: Outputs) -> AsyncGenerator[bytes, None]:
        yield self._encode([self._event("created"), self._event("in_progress")])
        try:
            async with aclosing(self._run(outputs)) as steps:
                async for events in steps:
                    if events:
                        yield self._encode(events)
        except EyrieError as error:
            yield self._encode(self._fail(rename_fields(error)))
        else:
            yield self._encode([self._event(self._response["status"])])

    async def _run(self, outputs: Outputs) -> AsyncGenerator[list[JsonObject], None]:
        """Yields the events of each output together, since Serve is slow for each chunk."""
        async with aclosing(outputs):
            async for output in outputs:
                self._logprobs += map(encode_logprobs, output.tokens)
                yield [each for event in output.events for each in self._add(event)]
        is_cut_off = output.finish_reason == "length"
        status: Status = "incomplete" if is_cut_off else "completed"
        self._response |= {
            "status": status,
            "completed_at": None if is_cut_off else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": _describe_usage(output.usage, await self._count_reasoning_tokens()),
        }
        yield list(self._finish(status))

    def _add(self, event: Event) -> Events:
        last, index = self._items[-1] if self._items else None, len(self._items)
        match event:
            case ToolCall() if event.id:
                callee = self._callees[event.name]
                kind = CustomToolCall if callee.is_custom else FunctionCall
                yield from self._open(kind(index, event.id, callee))
            case ReasoningDelta() if not isinstance(last, Reasoning):
                yield from self._open(Reasoning(index))
            case TextDelta() if not isinstance(last, OutputMessage):
                yield from self._open(OutputMessage(index))
        self._hand_over_logprobs()
        if delta := event.arguments if isinstance(event, ToolCall) else event.text:
            yield from self._items[-1].extend(delta)

    def _open(self, item: OutputItem) -> Events:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()

    def _finish(self, status: Status) -> Events:
        if not self._items:
            yield from self._open(OutputMessage(0))  # clients take an empty `output` for a fault
        self._hand_over_logprobs()
        yield from self._items[-1].close(status)

    def _hand_over_logprobs(self) -> None:
        if isinstance(item := self._items[-1], OutputMessage):
            item.add_logprobs(self._logprobs)
            self._logprobs = []

    def _fail(self, error: EyrieError) -> Events:
        """An open item is never closed, so no client runs a call that failed its schema."""
        if self._items:
            self._items[-1].status = "incomplete"
        failure = {"code": "server_error", "message": str(error)}
        self._response |= {"status": "failed", "error": failure}
        yield self._event("failed")
        # OpenAI's SDK raises only for an event with the key `error`.
        body = error_body(error)
        yield body["error"] | {"type": "error"} | body

    async def _count_reasoning_tokens(self) -> int:
        """The parser sees only text, so the reasoning is tokenised again."""
        texts = [item.text for item in self._items if isinstance(item, Reasoning)]
        if not texts:
            return 0
        encode = self._tokenizer.encode_batch_fast
        return sum(map(len, await asyncio.to_thread(encode, texts, add_special_tokens=False)))

    def _describe(self) -> JsonObject:
        return self._response | {"output": [item.describe() for item in self._items]}

    def _event(self, kind: str) -> JsonObject:
        return {"type": f"response.{kind}", "response": self._describe()}

    def _encode(self, events: Iterable[JsonObject]) -> bytes:
        lines = []
        for event in events:
            data = msgspec.json.encode(event | {"sequence_number": next(self._sequence_numbers)})
            lines.append(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data))
        chunk = b"".join(lines)
        for char, escape in _ESCAPES.items():
            chunk = chunk.replace(char, escape)
        return chunk


def _describe_usage(usage: Usage, num_reasoning: int) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": min(num_reasoning, usage.completion_tokens)},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
