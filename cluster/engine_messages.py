"""All that the front end and the coordinator exchange about requests: add, abort and output.

These are plain data, so the two sides could run in different processes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct

from eyrie.cluster.errors import EyrieError, RequestError, WorkerLostError
from eyrie.cluster.messages import LogitsParams, RankedLogprobs, SamplingParams, TopLogprobs

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class PromptImage:
    """An image, or a group of a video's frames, at its place in a prompt."""

    digest: bytes  # of the file, the page, the settings and the request's cache salt
    data: bytes = field(repr=False)  # the file, kept in case the image must be encoded again
    positions: Sequence[int]  # the prompt position of each embedding, ascending
    num_bytes: int  # of its embeddings in the encoder cache
    grid: tuple[int, ...] | None = None  # for M-RoPE: height, width and, for a video, its times
    page: int = 0  # of the image file, not of the KV cache
    settings: dict[str, Any] = field(default_factory=dict)  # for the image processor
    is_scaled_down: bool = False  # to fit the context or the encoder cache
    num_frames: int = 0  # of a video, if the file holds a group of them
    lora_id: int = 0  # of an adapter that changes the encoder; the digest then covers that too

    @property
    def extent(self) -> range:
        """From its first embedding to its last, with any text tokens between them."""
        return range(self.positions[0], self.positions[-1] + 1)

    def overlaps(self, start: int, end: int) -> bool:
        return self.positions[0] < end and start <= self.positions[-1]


class ThinkingBudget(Struct, frozen=True):
    """The most tokens that may stand between the start and the end of reasoning."""

    num_tokens: int
    start_id: int
    end_id: int
    has_begun: bool  # in the prompt


class LoraRequest(NamedTuple):
    id: int  # the adapter's place among the target's, from 1
    digest: bytes  # of its content


class NewRequest(Struct, frozen=True):
    """One sequence to generate."""

    id: str
    token_ids: list[int]
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    stop_token_ids: frozenset[int] = frozenset()
    images: Sequence[PromptImage] = ()
    logits_params: LogitsParams = LogitsParams()
    cache_salt: str = ""
    num_prompt_logprobs: int | None = None
    priority: int = 0  # lower is sooner
    thinking_budget: ThinkingBudget | None = None
    lora: LoraRequest | None = None


class Grammar(Struct, frozen=True):
    lark: str
    param: str  # the field of the API request that asked for it, for error messages


class AddRequests(Struct, frozen=True, tag=True):
    """Front end to coordinator: the choices of one API request."""

    requests: list[NewRequest]
    grammar: Grammar | None = None


class AbortRequest(Struct, frozen=True, tag=True):
    """Front end to coordinator. It has no effect on a request that has finished."""

    request_id: str


class TokenInfo(NamedTuple):
    is_drafted: bool  # the token was an accepted draft
    num_rejected: int  # the drafts that were dropped at this token
    logprobs: TopLogprobs | None


class Failure(Struct, frozen=True):
    """An `EyrieError` as data."""

    message: str
    status: int = 500
    param: str | None = None

    @classmethod
    def of(cls, error: EyrieError) -> Self:
        return cls(
            str(error), error.status, error.param if isinstance(error, RequestError) else None
        )

    def as_error(self) -> EyrieError:
        if self.status < 500:
            return RequestError(self.message, self.status, self.param)
        return (WorkerLostError if self.status == 503 else EyrieError)(self.message, self.status)


class Scheduled(NamedTuple):
    """A request has left the queue."""

    queue_time_s: float
    num_cached_tokens: int  # prompt tokens that the prefix cache supplied


class RequestOutput(Struct, frozen=True):
    """Coordinator to front end: a request has started, has new tokens, or has failed."""

    request_id: str
    token_ids: list[int] = []
    token_info: list[TokenInfo] = []
    finish_reason: FinishReason | None = None
    failure: Failure | None = None
    scheduled: Scheduled | None = None
    prompt_logprobs: list[RankedLogprobs] = []  # with the first token; from the prompt's second on
    encoder_wait_s: float = 0.0  # so far

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.failure)
