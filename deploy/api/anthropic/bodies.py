"""Anthropic's request bodies. Each is translated to a chat body, which checks the limits."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.anthropic.blocks import prepare_messages
from eyrie.deploy.api.anthropic.options import (
    CustomTool,
    JsonFormat,
    OutputConfig,
    SystemBlock,
    ThinkingConfig,
    ToolUseChoice,
)
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.api.protocol.known_fields import OF_GENERATION
from eyrie.deploy.api.protocol.messages import (
    FAIL_FAST,
    MAX_PARTS,
    MAX_TOOLS,
    Messages,
)
from eyrie.deploy.api.protocol.parsing import Body
from eyrie.deploy.chat.conversation import Conversation, Message
from eyrie.deploy.engine.request import GenerateRequest, TokenizeRequest
from eyrie.deploy.json_values import JsonObject

# Claude Code opens its system prompt with this. It varies, and so would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def _as_blocks(system: object) -> object:
    return [{"type": "text", "text": system}] if isinstance(system, str) else system


def _keeps_everything(context_management: object) -> bool:
    match context_management:
        case {"edits": list(edits)}:
            return all(isinstance(edit, dict) and edit.get("keep") == "all" for edit in edits)
    return not context_management


class CountTokensBody(Body):
    inert_fields: ClassVar[Collection[str]] = OF_GENERATION

    messages: Annotated[Messages, BeforeValidator(prepare_messages)]
    system: Annotated[
        list[SystemBlock],
        FAIL_FAST,
        Field(max_length=MAX_PARTS),
        BeforeValidator(_as_blocks, str | list[SystemBlock]),
    ] = Field([])
    tools: Annotated[list[CustomTool], FAIL_FAST] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: JsonObject = Field({})

    @model_validator(mode="before")
    @classmethod
    def _refuse_context_edits(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if not _keeps_everything(fields.get("context_management")):
            raise ValueError(
                "context_management may have only edits whose keep is 'all'; "
                "shorten the conversation in the client"
            )
        return {name: value for name, value in fields.items() if name != "context_management"}

    def to_tokenize_request(self) -> TokenizeRequest:
        request = self._as_chat({})
        assert isinstance(request.prompt, Conversation)
        return TokenizeRequest(request.prompt, model=self.model, cache_salt=request.cache_salt)

    def _as_chat(self, generation: JsonObject) -> GenerateRequest:
        fields = {
            "model": self.model,
            "cache_salt": self.cache_salt,
            "messages": self.messages,
            "continue_final_message": self.messages[-1].role == "assistant",
            "tools": [tool.as_function() for tool in self.tools],
            "tool_choice": self.tool_choice.as_tool_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "chat_template_kwargs": self._thinking_variables() | self.chat_template_kwargs,
        }
        request = ChatBody.parse(fields | generation).to_request()
        chat = request.prompt
        assert isinstance(chat, Conversation)
        # The system prompt goes in last, so that errors number the messages as the client did.
        return replace(request, prompt=replace(chat, messages=self._system() + chat.messages))

    def _system(self) -> list[Message]:
        texts = (block.text for block in self.system)
        text = "\n".join(text for text in texts if not text.startswith(_BILLING_HEADER))
        return [Message("system", [text])] if text else []

    def _thinking_variables(self) -> JsonObject:
        """Templates have one switch or the other, or none if their model has no choice."""
        is_disabled = self.thinking is not None and self.thinking.type == "disabled"
        variables: JsonObject = {"enable_thinking": self.thinking is not None and not is_disabled}
        if effort := "none" if is_disabled else self.output_config.effort:
            variables["reasoning_effort"] = effort
        return variables


class MessagesBody(CountTokensBody):
    inert_fields = ()

    max_tokens: int = Field(ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    priority: int = 0
    stop_sequences: Annotated[list[str], FAIL_FAST] = Field([])
    output_format: JsonFormat | None = None  # the beta's name for output_config.format
    stream: bool = False

    @model_validator(mode="after")
    def _refuse_prefill_of_json(self) -> Self:
        if self.messages[-1].role == "assistant" and (
            self.output_config.format or self.output_format
        ):
            raise RequestError(
                "messages: a final assistant message (prefill) cannot be used with "
                "output_config.format, which covers the whole answer"
            )
        return self

    def to_request(self) -> GenerateRequest:
        same = {"max_tokens", "temperature", "top_p", "top_k", "seed", "priority", "stream"}
        fields = self.model_dump(include=same) | {"stop": self.stop_sequences}
        fields["thinking_token_budget"] = self.thinking and self.thinking.budget_tokens
        if json_format := self.output_config.format or self.output_format:
            fields["response_format"] = json_format.as_response_format()
        return self._as_chat(fields)
