"""The body of a request. It becomes a chat's body, so both get the same checks."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from eyrie.cluster.errors import EyrieError, RequestError
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.api.protocol.generation import MAX_TOP_LOGPROBS, GenerationBody
from eyrie.deploy.api.protocol.image_parts import ProcessorKwargs
from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.api.protocol.messages import (
    FAIL_FAST,
    ResponseFormat,
    Tool,
)
from eyrie.deploy.api.responses.input_items import NOTHING_STORED, Items, join_turns
from eyrie.deploy.api.responses.tools import Callee, ToolChoice, Tools, as_functions
from eyrie.deploy.chat.conversation import Conversation, Message
from eyrie.deploy.engine.request import GenerateRequest
from eyrie.deploy.json_values import JsonObject

_NAME_OF_CHAT_FIELD = {
    "max_completion_tokens": "max_output_tokens",
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}
_WAY_OUT = {name: f"use {own}" for name, own in _NAME_OF_CHAT_FIELD.items()} | {
    "background": "Eyrie stores nothing; wait for the response, or stream it",
    "context_management": "Eyrie never compacts a conversation; shorten input yourself",
    "conversation": NOTHING_STORED,
    "logprobs": "add 'message.output_text.logprobs' to include",
    "previous_response_id": NOTHING_STORED,
    "prompt": "Eyrie stores no prompts; send the text in instructions or input",
    "prompt_logprobs": "use /v1/chat/completions",
    "return_tokens": "use /v1/chat/completions",
}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "top_logprobs",
    "top_p",
    "truncation",
)


def rename_fields(error: EyrieError) -> EyrieError:
    """The error of a chat, in the names that this API has for its fields."""
    if not (isinstance(error, RequestError) and error.param):
        return error
    name, dot, rest = error.param.partition(".")
    own = _NAME_OF_CHAT_FIELD.get(name, name)
    return RequestError(
        str(error).replace(name, own, 1), error.status, own + dot + rest, error.code
    )


_Label = Annotated[str, Field(max_length=512)]


class TextFormat(ResponseFormat):
    name: str = Field("response", max_length=256)

    @model_validator(mode="before")
    @classmethod
    def _require_a_flat_schema(cls, fields: object) -> object:
        given = fields if isinstance(fields, dict) else {}
        if given.get("type") == "json_schema" and given.get("schema") is None:
            raise ValueError("the type json_schema needs the field schema beside it")
        return fields


class TextOptions(RequestModel, extra="forbid"):
    format: TextFormat = TextFormat()
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(RequestModel, extra="forbid"):
    """The reasoning itself is returned, so no summary of it is written."""

    effort: str | Annotated[float, Field(strict=True)] | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponsesBody(GenerationBody):
    input: Items
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], FAIL_FAST] = Field([])
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[_Label, _Label] = Field({}, max_length=16, fail_fast=True)
    chat_template_kwargs: JsonObject = Field({})
    mm_processor_kwargs: ProcessorKwargs = ProcessorKwargs()
    n: SkipJsonSchema[Literal[1]] = 1
    # Chat's own fields, which are refused here.
    max_tokens: SkipJsonSchema[None] = None
    max_completion_tokens: SkipJsonSchema[None] = None
    response_format: SkipJsonSchema[ResponseFormat] = ResponseFormat()
    prompt_logprobs: SkipJsonSchema[None] = None
    return_tokens: SkipJsonSchema[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_by_name(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, way_out in _WAY_OUT.items():
            if given.get(name) or (name == "prompt_logprobs" and given.get(name) == 0):
                raise RequestError(f"{name} is not supported: {way_out}", param=name)
        if given.get("truncation") == "auto":
            message = "truncation 'auto' is not supported: shorten input yourself"
            raise RequestError(message, param="truncation")
        return {k: v for k, v in given.items() if k not in _WAY_OUT}

    @model_validator(mode="after")
    def _refuse_logprobs_of_calls(self) -> Self:
        if self.num_top_logprobs is not None and self.tools and self.tool_choice != "none":
            raise RequestError(
                "a function_call has no place for logprobs; use /v1/chat/completions, or no tools",
                param="top_logprobs" if self.top_logprobs else "include",
            )
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        is_wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_wanted else None

    def to_request(self) -> GenerateRequest:
        """Its errors, like the engine's, need `rename_fields`."""
        request = super().to_request()
        params = replace(request.params, max_tokens=self.max_output_tokens)
        return replace(request, params=params)

    def _response_format(self) -> ResponseFormat:
        return self.text.format

    def _prompt(self) -> Conversation:
        choice = self.tool_choice
        chat = {
            "messages": [item.as_message() for item in self.input],  # so each keeps its index
            "tools": [Tool(function=function) for _, function in as_functions(self.tools)],
            "tool_choice": choice if isinstance(choice, str) else {"function": dict(choice)},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "mm_processor_kwargs": self.mm_processor_kwargs,
        }
        conversation = ChatBody.parse(chat).to_request().prompt
        assert isinstance(conversation, Conversation)
        opening = [Message("system", [self.instructions])] if self.instructions else []
        if not (messages := join_turns(opening + conversation.messages)):
            raise RequestError("input holds nothing that a model can read", param="input")
        return replace(conversation, messages=messages)

    def callees(self) -> dict[str, Callee]:
        """The tools, by the names that the model calls them."""
        return {function.name: callee for callee, function in as_functions(self.tools)}

    def echo(self) -> JsonObject:
        """The fields that a response repeats."""
        form = self.text.format
        schema = {"name": form.name, "schema": form.wanted} if form.type == "json_schema" else {}
        choice = self.tool_choice
        identity = {"id": self.request_id} if self.request_id else {}
        return {name: getattr(self, name) for name in _ECHOED} | {
            **identity,
            "text": {"format": {"type": form.type} | schema},
            "tools": [tool.model_dump() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else dict(choice),
        }
