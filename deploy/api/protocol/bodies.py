"""OpenAI's request bodies.

HTTP and the handle both parse them here, so both get the same checks.
"""

import dataclasses
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    ValidationError,
    model_validator,
)

from eyrie.cluster.errors import RequestError, describe_invalid, locate_invalid
from eyrie.deploy.api.protocol.conversion import to_messages, to_tools
from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.api.protocol.messages import (
    FAIL_FAST,
    Messages,
    NamedTool,
    ResponseFormat,
    ToolChoice,
    Tools,
    describe_unsupported,
)
from eyrie.deploy.api.protocol.neutral_fields import NEUTRAL_VALUES, is_neutral
from eyrie.deploy.chat.conversation import Conversation
from eyrie.deploy.engine.request import GenerateRequest, GenerationParams, TokenizeRequest
from eyrie.deploy.json_values import JsonObject, replace_lone_surrogates

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_JSON_VALUES = 1 << 20

_MIN_BIAS = -100
_PENALTIES_OFF = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}

TokenIds = Annotated[list[StrictInt], FAIL_FAST]
_Stop = Annotated[str, Field(max_length=1024)]
_Bias = Annotated[
    float,
    Field(ge=_MIN_BIAS, le=100),
    BeforeValidator(lambda bias: _MIN_BIAS if bias is False else bias),  # llama.cpp's ban
]
_TokenLimit = Annotated[
    Annotated[int, Field(ge=1)] | None,
    BeforeValidator(lambda limit: None if limit == -1 else limit, int | None),  # -1 is no limit
]
_Effort = Annotated[
    Annotated[Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"], Tag("<level>")]
    | Annotated[float, Field(ge=0, le=1, strict=True), Tag("<number>")],
    Discriminator(lambda effort: "<level>" if isinstance(effort, str) else "<number>"),
]
_Prompt = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[TokenIds, Tag("<ids>")],
    Discriminator(lambda prompt: "<text>" if isinstance(prompt, str) else "<ids>"),
]


def _as_stop_strings(stop: object) -> object:
    """An empty string asks for no stop."""
    strings = [stop] if isinstance(stop, str) else stop
    return [each for each in strings if each != ""] if isinstance(strings, list) else strings


def _as_biases(biases: object) -> object:
    """llama.cpp also takes a list of pairs."""
    if isinstance(biases, list) and all(isinstance(pair, list) for pair in biases):
        with suppress(TypeError, ValueError):
            return dict(biases)
    return biases


def _as_prompts(prompt: object) -> object:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_many else [prompt]


class Body(RequestModel):
    """A field that is not declared is refused, unless it is known to have no effect."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    @classmethod
    def parse(cls, body: bytes | dict[str, Any]) -> Self:
        try:
            if isinstance(body, dict):
                return cls.model_validate(replace_lone_surrogates(body))
            return cls._parse_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise RequestError(describe_invalid(error), param=locate_invalid(error)) from None
        except RecursionError:
            raise RequestError("the body is nested too deeply") from None

    @classmethod
    def _parse_json(cls, body: bytes) -> Self:
        """pydantic's parser copies the least, but only Python's reads a lone surrogate."""
        _limit_values(body)
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            if error.errors(include_input=False)[0]["type"] != "json_invalid":
                raise
            try:
                fields = json.loads(body)
            except ValueError:
                raise error from None
        return cls.model_validate(replace_lone_surrogates(fields))

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if not is_neutral(name, value):
                known = (field.alias or own for own, field in type(self).model_fields.items())
                message = describe_unsupported(name, () if name in NEUTRAL_VALUES else known)
                raise RequestError(message, param=name[:64])
        return self


BodyT = TypeVar("BodyT", bound=Body)


def _limit_values(body: bytes) -> None:
    """A small value takes dozens of times its bytes once parsed, so count the values first."""
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
        raise RequestError(f"the body has more than {MAX_JSON_VALUES:,} commas and brackets", 413)


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    """Where a default is None, the checkpoint's generation config decides."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: Annotated[
        Annotated[int, Field(ge=-(2**63), lt=2**64)] | None,
        AfterValidator(lambda seed: None if seed == -1 else seed),
    ] = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[
        dict[int, _Bias], Field(max_length=4096, fail_fast=True), BeforeValidator(_as_biases)
    ] = Field({})
    stop: Annotated[
        list[_Stop], FAIL_FAST, BeforeValidator(_as_stop_strings, _Stop | list[_Stop])
    ] = Field([], max_length=64)
    stop_token_ids: TokenIds = Field([], max_length=1024)
    min_tokens: int = Field(0, ge=0)
    max_tokens: _TokenLimit = None
    max_completion_tokens: _TokenLimit = None
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    return_tokens: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _translate_llama_cpp_names(cls, given: object) -> object:
        """llama.cpp's penalties count only the latest tokens, so they equal ours only when off."""
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        if "n_predict" in fields:
            fields["max_tokens"] = fields.pop("n_predict")
        if fields.get("repeat_last_n") == 0:
            fields |= _PENALTIES_OFF | {"repeat_penalty": 1}
        if fields.get("repeat_penalty") == 1:
            fields.setdefault("repetition_penalty", fields.pop("repeat_penalty"))
        if all(fields.get(name, off) == off for name, off in _PENALTIES_OFF.items()):
            fields.pop("repeat_last_n", None)
        return fields

    @model_validator(mode="after")
    def _prefer_the_newer_limit(self) -> Self:
        if "max_completion_tokens" in self.model_fields_set:
            self.max_tokens = self.max_completion_tokens
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        """None if no logprobs are wanted, and 0 for only those of the sampled tokens."""
        raise NotImplementedError

    def to_request(self) -> GenerateRequest:
        """The fields of `GenerationParams` have OpenAI's names."""
        params = GenerationParams(
            **{f.name: getattr(self, f.name) for f in dataclasses.fields(GenerationParams)}
        )
        schema, salt = self.response_format.wanted, self.cache_salt or ""
        return GenerateRequest(self._prompt(), params, schema, self.model, salt, self.stream)

    def _prompt(self) -> Conversation | Sequence[str | list[int]]:
        raise NotImplementedError


class ChatBody(GenerationBody):
    messages: Messages
    chat_template_kwargs: JsonObject = Field({})
    tools: Tools = Field([])
    reasoning_effort: _Effort | None = None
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
        return Conversation(
            to_messages(self.messages),
            to_tools(self.tools),
            self.chat_template_kwargs,
            "required" if isinstance(choice, NamedTool) else choice,
            choice.function.name if isinstance(choice, NamedTool) else None,
            self.parallel_tool_calls,
            self.reasoning_effort,
        )


class CompletionBody(GenerationBody):
    prompts: Annotated[
        list[_Prompt],
        FAIL_FAST,
        BeforeValidator(_as_prompts, json_schema_input_type=_Prompt | list[_Prompt]),
        Field(alias="prompt", max_length=MAX_CHOICES),
    ]
    max_tokens: _TokenLimit = 16
    echo: bool = False
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None,
        BeforeValidator(lambda count: None if count is False else count),
    ] = None

    @model_validator(mode="after")
    def _limit_choices(self) -> Self:
        if self.n * len(self.prompts) > MAX_CHOICES:
            raise RequestError(f"n times the number of prompts is over {MAX_CHOICES}", param="n")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    def to_request(self) -> GenerateRequest:
        return dataclasses.replace(super().to_request(), echo=self.echo)

    def _prompt(self) -> Sequence[str | list[int]]:
        return self.prompts


class TokenizeBody(Body):
    """A `prompt` as /v1/completions reads it, or `messages` as /v1/chat/completions does."""

    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt
    messages: Messages | None = None
    chat_template_kwargs: JsonObject = Field({})
    tools: Tools = Field([])
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_it_has_one(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self

    def to_request(self) -> TokenizeRequest:
        prompt: Conversation | str = self.prompt or ""
        if self.messages:
            prompt = Conversation(
                to_messages(self.messages), to_tools(self.tools), self.chat_template_kwargs
            )
        return TokenizeRequest(prompt, self.add_special_tokens, self.model, self.cache_salt or "")


class DetokenizeBody(Body):
    tokens: TokenIds
