"""Request bodies. HTTP and the handle both come through here, so both get the same checks."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from eyrie.cluster.errors import RequestError, describe_invalid

_MAX_PARTS = 10_000
# Fields that cannot change an answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "prompt_cache_key"}
# Fields that are not supported, and the values at which they ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
}


# Else every bad item of a list gets an error object, hundreds of times the size of the item.
_FAIL_FAST = Field(fail_fast=True)


def _is_neutral(name: str, value: object) -> bool:
    # To Python 0 equals False, but `logprobs: 0` asks for the chosen tokens' log-probabilities.
    neutral = _NEUTRAL.get(name, [])
    return any(value == v and isinstance(value, bool) == isinstance(v, bool) for v in neutral)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_parts(content: object) -> object:
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content or ""}]
    return content


def _limit_parts(messages: object) -> object:
    """Validation runs on the coordinator's loop, so its work must be bounded."""
    if isinstance(messages, list):
        contents = (
            m.get("content") if isinstance(m, dict) else m for m in messages[: _MAX_PARTS + 1]
        )
        if sum(len(c) if isinstance(c, list) else 1 for c in contents) > _MAX_PARTS:
            raise ValueError(f"the conversation has more than {_MAX_PARTS:,} parts")
    return messages


def _only_prompt(prompt: object) -> object:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("a list of prompts is not supported; send one request for each")
        return prompt[0]
    return prompt


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class ChatMessage(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        _FAIL_FAST,
        BeforeValidator(_as_parts),
        Field(min_length=1, validate_default=True, default=None),
    ]
    tool_calls: object = None

    @field_validator("tool_calls")
    @classmethod
    def _refuse_tool_calls(cls, calls: object) -> None:
        if calls:
            raise ValueError("tool calls are not supported")


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationBody(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]],
        _FAIL_FAST,
        BeforeValidator(_listed),
    ] = Field([], max_length=64)
    max_tokens: int | None = Field(None, ge=1)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes | dict[str, Any]) -> Self:
        try:
            if isinstance(body, bytes):
                return cls.model_validate_json(body)
            return cls.model_validate(body)
        except ValidationError as error:
            raise RequestError(describe_invalid(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: object) -> object:
        if isinstance(body, dict):
            return {name: value for name, value in body.items() if value is not None}
        return body

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED and not _is_neutral(name, value):
                raise ValueError(f"the field {name[:64]!r} is not supported")
        return self


class ChatBody(GenerationBody):
    messages: Annotated[list[ChatMessage], _FAIL_FAST, BeforeValidator(_limit_parts)] = Field(
        min_length=1
    )
    max_completion_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _prefer_the_newer_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class CompletionBody(GenerationBody):
    prompt: Annotated[str | Annotated[list[StrictInt], _FAIL_FAST], BeforeValidator(_only_prompt)]
    max_tokens: int | None = Field(16, ge=1)
