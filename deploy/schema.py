"""Request bodies. HTTP and the handle both come through here, so both get the same checks."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import (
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
from eyrie.deploy.chat_schema import (
    FAIL_FAST,
    JsonObject,
    Messages,
    NamedTool,
    ResponseFormat,
    ToolChoice,
    Tools,
    describe_unsupported,
)
from eyrie.deploy.lenient import Lenient

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_JSON_VALUES = 1 << 20
MAX_UNSTREAMED_LOGPROBS = 1 << 22

# Fields that cannot change an answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Fields that are not supported, and the values at which they ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "continue_final_message": [False],
    "echo": [False],
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "modalities": [["text"]],
    "skip_special_tokens": [True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
}

TokenIds = Annotated[list[StrictInt], FAIL_FAST]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Prompt = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[TokenIds, Tag("<ids>")],
    Discriminator(lambda prompt: "<text>" if isinstance(prompt, str) else "<ids>"),
]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(prompt: object) -> object:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_many else [prompt]


class Body(Lenient):
    """A field that is not declared is refused, unless it is known to have no effect."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    @classmethod
    def parse(cls, body: bytes | dict[str, Any]) -> Self:
        try:
            if not isinstance(body, bytes):
                return cls.model_validate(body)
            _limit_values(body)
            return cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise RequestError(describe_invalid(error), param=locate_invalid(error)) from None

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED and value not in _NEUTRAL.get(name, []):
                known = (field.alias or own for own, field in type(self).model_fields.items())
                message = describe_unsupported(name, () if name in _NEUTRAL else known)
                raise RequestError(message, param=name[:64])
        return self


def _limit_values(body: bytes) -> None:
    """Parsed, a small value takes dozens of times its bytes. Counting them beforehand is quick."""
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
        raise RequestError(f"the body has more than {MAX_JSON_VALUES:,} commas and brackets", 413)


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    """Where a default is None, the checkpoint's generation config decides."""

    is_chat: ClassVar[bool]

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=4096, fail_fast=True
    )
    stop: Annotated[
        list[_Stop], FAIL_FAST, BeforeValidator(_listed, json_schema_input_type=_Stop | list[_Stop])
    ] = Field([], max_length=64)
    stop_token_ids: TokenIds = Field([], max_length=1024)
    min_tokens: int = Field(0, ge=0)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    return_tokens: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _prefer_the_newer_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        """None if no log-probabilities are wanted; 0 for those of the chosen tokens alone."""
        raise NotImplementedError

    @property
    def name_of_limit(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"

    def check_size_of_reply(self, limits: list[int]) -> None:
        """`limits` is the most tokens for each prompt. One choice is bounded by the context."""
        if self.stream or self.num_top_logprobs is None or self.n * len(limits) == 1:
            return
        if self.n * sum(limits) * (1 + self.num_top_logprobs) > MAX_UNSTREAMED_LOGPROBS:
            raise RequestError(
                f"the choices could have more than {MAX_UNSTREAMED_LOGPROBS:,} logprobs in all; "
                "lower max_tokens, or stream them",
                param="logprobs",
            )


class ChatBody(GenerationBody):
    is_chat = True

    messages: Messages
    chat_template_kwargs: JsonObject = Field({})
    tools: Tools = Field([])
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


class CompletionBody(GenerationBody):
    is_chat = False

    prompts: Annotated[
        list[_Prompt],
        FAIL_FAST,
        BeforeValidator(_as_prompts, json_schema_input_type=_Prompt | list[_Prompt]),
        Field(alias="prompt", max_length=MAX_CHOICES),
    ]
    max_tokens: int | None = Field(16, ge=1)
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


class DetokenizeBody(Body):
    tokens: TokenIds
