"""The items of a response's `output`, each with the events that open, extend and close it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import msgspec
from pydantic_core import from_json

from eyrie.deploy.api.responses.tools import Callee
from eyrie.deploy.engine.replies import Logprob, Token
from eyrie.deploy.json_values import JsonObject

Status = Literal["in_progress", "completed", "incomplete"]
Events = Iterator[JsonObject]


class OutputItem(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.status: Status = "in_progress"
        self._id, self._index = f"{self.id_prefix}_{uuid.uuid4().hex}", index
        self._deltas: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._deltas)

    def describe(self) -> JsonObject:
        return {"id": self._id, "status": self.status} | self._fields()

    def open(self) -> Events:
        yield self._item_event("added")

    def extend(self, delta: str) -> Events:
        self._deltas.append(delta)
        yield self._delta_event(delta)

    def close(self, status: Status) -> Events:
        self.status = status
        yield from self._done_events()
        yield self._item_event("done")

    def _item_event(self, step: str) -> JsonObject:
        kind = f"response.output_item.{step}"
        return {"type": kind, "output_index": self._index, "item": self.describe()}

    def _event(self, kind: str, **fields: object) -> JsonObject:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}

    @abstractmethod
    def _fields(self) -> JsonObject: ...

    @abstractmethod
    def _delta_event(self, delta: str) -> JsonObject: ...

    @abstractmethod
    def _done_events(self) -> Events: ...


class FunctionCall(OutputItem):
    id_prefix = "fc"

    def __init__(self, index: int, call_id: str, callee: Callee) -> None:
        super().__init__(index)
        namespace = {"namespace": callee.namespace} if callee.namespace else {}
        self._call = {"call_id": call_id, "name": callee.name} | namespace

    def _fields(self) -> JsonObject:
        return {"type": "function_call", **self._call, "arguments": self.text}

    def _delta_event(self, delta: str) -> JsonObject:
        return self._event("function_call_arguments.delta", delta=delta)

    def _done_events(self) -> Events:
        name = self._call["name"]
        yield self._event("function_call_arguments.done", name=name, arguments=self.text)


class CustomToolCall(FunctionCall):
    """The model writes the input as a function's one argument, which is sent once it is whole."""

    id_prefix = "ctc"

    @property
    def text(self) -> str:
        try:
            return str(from_json(super().text, allow_partial="trailing-strings").get("input", ""))
        except ValueError:  # it has not begun
            return ""

    def extend(self, delta: str) -> Events:
        self._deltas.append(delta)
        return iter(())

    def _fields(self) -> JsonObject:
        return {"type": "custom_tool_call", **self._call, "input": self.text}

    def _done_events(self) -> Events:
        yield self._event("custom_tool_call_input.delta", delta=self.text)
        yield self._event("custom_tool_call_input.done", input=self.text)


class _ItemWithContent(OutputItem):
    """It opens with no content, and then gets its one part."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._has_part = False

    def open(self) -> Events:
        yield from super().open()
        self._has_part = True
        yield self._part_event("content_part.added", part=self._part())

    def _content(self) -> list[JsonObject]:
        return [self._part()] if self._has_part else []

    def _part_event(self, kind: str, **fields: object) -> JsonObject:
        return self._event(kind, content_index=0, **fields)

    @abstractmethod
    def _part(self) -> JsonObject: ...


class Reasoning(_ItemWithContent):
    id_prefix = "rs"

    def _fields(self) -> JsonObject:
        return {"type": "reasoning", "summary": [], "content": self._content()}

    def _part(self) -> JsonObject:
        return {"type": "reasoning_text", "text": self.text}

    def _delta_event(self, delta: str) -> JsonObject:
        return self._part_event("reasoning_text.delta", delta=delta)

    def _done_events(self) -> Events:
        yield self._part_event("reasoning_text.done", text=self.text)
        yield self._part_event("content_part.done", part=self._part())


class OutputMessage(_ItemWithContent):
    id_prefix = "msg"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[msgspec.Raw] = []
        self._num_sent = 0  # of the logprobs

    def add_logprobs(self, entries: Sequence[msgspec.Raw]) -> None:
        """They go out with the next delta."""
        self._logprobs += entries

    def _fields(self) -> JsonObject:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _part(self) -> JsonObject:
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": logprobs}

    def _delta_event(self, delta: str) -> JsonObject:
        unsent, self._num_sent = self._logprobs[self._num_sent :], len(self._logprobs)
        return self._part_event("output_text.delta", delta=delta, logprobs=unsent)

    def _done_events(self) -> Events:
        yield self._part_event("output_text.done", text=self.text, logprobs=self._logprobs)
        yield self._part_event("content_part.done", part=self._part())


def encode_logprobs(token: Token) -> msgspec.Raw:
    """Four closing events repeat every entry, and encoding them then could block the loop."""
    assert token.logprob is not None
    entry = _describe_logprob(token.logprob)
    entry["top_logprobs"] = list(map(_describe_logprob, token.top_logprobs))
    return msgspec.Raw(msgspec.json.encode(entry))


def _describe_logprob(logprob: Logprob) -> JsonObject:
    return {"token": logprob.text, "logprob": logprob.logprob, "bytes": list(logprob.utf8)}
