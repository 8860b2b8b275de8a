"""The requests that the engine takes. Every route and the handle convert their bodies to these."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from eyrie.deploy.chat.conversation import Conversation
from eyrie.deploy.chat.truncation import Truncation
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.text_grammar import TextGrammar


@dataclass(frozen=True)
class GenerationParams:
    """Where a field is None, the checkpoint's generation config decides."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    max_tokens: int | None = None  # 0 only with `echo`
    thinking_token_budget: int | None = None
    ignore_eos: bool = False
    num_top_logprobs: int | None = None  # None for no logprobs, and 0 for only the sampled token's
    prompt_logprobs: int | None = None  # likewise, for the prompt's tokens
    return_tokens: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


@dataclass(frozen=True)
class GenerateRequest:
    prompt: Conversation | Sequence[str | list[int]]  # each raw prompt gets `n` choices
    params: GenerationParams = field(default_factory=GenerationParams)
    content_format: JsonObject | TextGrammar | None = None  # a JSON schema, or a grammar
    model: str | None = None
    cache_salt: str = ""
    is_streamed: bool = True
    echo: bool = False  # each choice begins with its raw prompt
    add_special_tokens: bool = True  # to a raw prompt
    format_param: str = "response_format"  # the field that gave `content_format`
    truncation: Truncation | None = None
    priority: int = 0  # lower is sooner
    request_id: str | None = None  # the caller's own, which only labels the response


@dataclass(frozen=True)
class TokenizeRequest:
    prompt: Conversation | str
    add_special_tokens: bool = True  # to a raw prompt
    model: str | None = None
    cache_salt: str = ""
