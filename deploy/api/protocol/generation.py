"""The fields that chat, completions and responses have in common."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, model_validator

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.api.protocol.messages import FAIL_FAST, ResponseFormat
from eyrie.deploy.api.protocol.parsing import Body
from eyrie.deploy.api.protocol.structured_outputs import Choices, Schema, Source, StructuredOutputs
from eyrie.deploy.chat.conversation import Conversation
from eyrie.deploy.chat.truncation import Truncation
from eyrie.deploy.engine.request import GenerateRequest, GenerationParams
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.text_grammar import TextGrammar

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20

_MIN_BIAS = -100
_PENALTIES_OFF = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}

TokenIds = Annotated[list[StrictInt], FAIL_FAST]
_Stop = Annotated[str, Field(max_length=1024)]
_Bias = Annotated[
    float,
    Field(ge=_MIN_BIAS, le=100),
    BeforeValidator(lambda bias: _MIN_BIAS if bias is False else bias),  # llama.cpp's ban
]
_MINUS_ONE_IS_NO_LIMIT = BeforeValidator(lambda limit: None if limit == -1 else limit, int | None)
_TokenLimit = Annotated[Annotated[int, Field(ge=1)] | None, _MINUS_ONE_IS_NO_LIMIT]
TokenCount = Annotated[Annotated[int, Field(ge=0)] | None, _MINUS_ONE_IS_NO_LIMIT]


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
    thinking_token_budget: TokenCount = None
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    request_id: str | None = Field(None, max_length=256)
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
        formats = self._formats()
        if len(formats) > 1:
            message = f"{' and '.join(formats)} each constrain the answer; give only one"
            raise RequestError(message, param=list(formats)[-1])
        format_param, content_format = formats.popitem() if formats else ("response_format", None)
        num_kept = self.truncate_prompt_tokens
        return GenerateRequest(
            self._prompt(),
            params,
            content_format,
            self.model,
            self.cache_salt or "",
            self.stream,
            format_param=format_param,
            truncation=None if num_kept is None else Truncation(num_kept, self.truncation_side),
            priority=self.priority,
            request_id=self.request_id,
        )

    def _formats(self) -> dict[str, JsonObject | TextGrammar]:
        """What the content must satisfy, by the field that says so."""
        given = {"structured_outputs": self.structured_outputs} if self.structured_outputs else {}
        for kind in "json", "regex", "choice", "grammar":
            if (value := getattr(self, f"guided_{kind}")) is not None:
                given[f"guided_{kind}"] = StructuredOutputs.model_validate({kind: value})
        formats = {name: each.wanted for name, each in given.items()}
        schema = self._response_format().wanted
        return formats if schema is None else {"response_format": schema, **formats}

    def _response_format(self) -> ResponseFormat:
        return self.response_format

    def _prompt(self) -> Conversation | Sequence[str | list[int]]:
        raise NotImplementedError
