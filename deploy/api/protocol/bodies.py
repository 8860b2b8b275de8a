"""The bodies of chat, completions, tokenize and detokenize."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.protocol.chat_prompt import ChatPromptBody
from eyrie.deploy.api.protocol.generation import (
    MAX_CHOICES,
    MAX_TOP_LOGPROBS,
    GenerationBody,
    TokenCount,
    TokenIds,
)
from eyrie.deploy.api.protocol.known_fields import OF_GENERATION
from eyrie.deploy.api.protocol.messages import FAIL_FAST, Messages, NamedTool, ToolChoice
from eyrie.deploy.api.protocol.parsing import Body
from eyrie.deploy.chat.conversation import Conversation
from eyrie.deploy.engine.request import GenerateRequest, TokenizeRequest

_Prompt = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[TokenIds, Tag("<ids>")],
    Discriminator(lambda prompt: "<text>" if isinstance(prompt, str) else "<ids>"),
]


def _as_prompts(prompt: object) -> object:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_many else [prompt]


class ChatBody(GenerationBody, ChatPromptBody):
    messages: Messages
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        choice, names = self.tool_choice, [tool.function.name for tool in self.tools]
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        if len(set(names)) < len(names):
            raise RequestError("two tools have the same name", param="tools")
        if choice == "required" and not names:
            raise RequestError("tool_choice is 'required', but tools is empty", param="tool_choice")
        if isinstance(choice, NamedTool) and (name := choice.function.name) not in names:
            raise RequestError(f"{name[:64]!r} is not among the tools", param="tool_choice")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def _prompt(self) -> Conversation:
        choice = self.tool_choice
        return replace(
            self._conversation(self.messages),
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            named_tool=choice.function.name if isinstance(choice, NamedTool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
        )


class CompletionBody(GenerationBody):
    prompts: Annotated[
        list[_Prompt],
        FAIL_FAST,
        BeforeValidator(_as_prompts, json_schema_input_type=_Prompt | list[_Prompt]),
        Field(alias="prompt", max_length=MAX_CHOICES),
    ]
    max_tokens: TokenCount = 16
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None,
        BeforeValidator(lambda count: None if count is False else count),
    ] = None

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if self.thinking_token_budget is not None:
            message = (
                "thinking_token_budget needs a chat, since a raw prompt has no reasoning format"
            )
            raise RequestError(message, param="thinking_token_budget")
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens may be 0 only with echo", param="max_tokens")
        if self.n * len(self.prompts) > MAX_CHOICES:
            raise RequestError(f"n times the number of prompts is over {MAX_CHOICES}", param="n")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    def to_request(self) -> GenerateRequest:
        return replace(
            super().to_request(), echo=self.echo, add_special_tokens=self.add_special_tokens
        )

    def _prompt(self) -> Sequence[str | list[int]]:
        return self.prompts


class TokenizeBody(ChatPromptBody):
    """A `prompt` as /v1/completions reads it, or `messages` as /v1/chat/completions does."""

    inert_fields = OF_GENERATION

    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt
    messages: Messages | None = None
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_it_has_one(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if (
            self.messages
            and self.add_special_tokens
            and "add_special_tokens" in self.model_fields_set
        ):
            message = "add_special_tokens is for a prompt; the chat template adds those of messages"
            raise RequestError(message, param="add_special_tokens")
        return self

    def to_request(self) -> TokenizeRequest:
        prompt = self._conversation(self.messages) if self.messages else self.prompt or ""
        return TokenizeRequest(prompt, self.add_special_tokens, self.model, self.cache_salt or "")


class DetokenizeBody(Body):
    tokens: TokenIds
