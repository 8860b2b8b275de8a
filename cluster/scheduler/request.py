"""One sequence in the scheduler: its known tokens, its computed tokens and what it holds."""

import time
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from eyrie.cluster.engine_messages import (
    FinishReason,
    LoraRequest,
    NewRequest,
    PromptImage,
    RequestOutput,
    TokenInfo,
)
from eyrie.cluster.messages import Grid, LogitsParams, RankedLogprobs, SamplingParams, TopLogprobs
from eyrie.cluster.scheduler.logits_state import GrammarMatcher, LogitsState
from eyrie.cluster.scheduler.ngram import NgramProposer

# Any request may be in flight when a worker is lost. Twice within this many tokens is suspicious.
_SUSPICION_TOKENS = 16


@dataclass(eq=False)
class Request:
    id: str
    token_ids: list[int] = field(repr=False)  # the prompt, and then every generated token
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_token_ids: frozenset[int] = frozenset()
    images: Sequence[PromptImage] = ()
    logits_state: LogitsState | None = None
    cache_salt: str = field(default="", repr=False)  # only requests with one salt share pages
    num_prompt_logprobs: int | None = None
    priority: int = 0  # lower is sooner
    lora: LoraRequest | None = None

    @classmethod
    def of(cls, new: NewRequest, grammar: GrammarMatcher | None = None) -> Self:
        state = None
        if grammar or new.thinking_budget or new.logits_params != LogitsParams():
            state = LogitsState(new.logits_params, new.token_ids, grammar, new.thinking_budget)
        return cls(
            new.id,
            list(new.token_ids),
            new.max_tokens,
            new.sampling,
            new.stop_token_ids,
            new.images,
            state,
            new.cache_salt,
            new.num_prompt_logprobs,
            new.priority,
            new.lora,
        )

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)
        self.grids: tuple[Grid, ...] = tuple(
            (image.positions[0], *image.grid) for image in self.images if image.grid
        )
        self.num_cached_tokens = 0  # prompt tokens that the prefix cache supplied
        self.prompt_logprobs: list[RankedLogprobs] = []  # so far
        self.is_finished = False
        self.arrived_at = time.monotonic()
        self.started_at: float | None = None  # when it first left the queue
        self.awaits_encoder_since: float | None = None
        self._encoder_wait_s = 0.0
        self._watched_until = self._suspect_until = 0  # lengths of `token_ids`

        self.num_scheduled = 0  # positions whose KV is written, or will be by a batch in flight
        self.num_in_flight = 0  # batches in flight that include this request
        self.is_sampling = False  # one of them will extend it, so there is nothing to schedule
        self.drafts: list[int] = []
        self.num_proposals = 0  # the drafter's; a copy that replaced them may be longer
        self.ngram_proposer = NgramProposer()
        self.sampled_at = 0.0  # when its last tokens came, by `DraftLengthController`'s clock

        self.page_tables: list[array[int]] = []  # one for each cache group, while it is running
        self.page_keys: list[bytes] = []
        self.num_published_pages = 0
        # The images that are still to be read, in prompt order: first the pinned, then the rest.
        self.pinned: deque[PromptImage] = deque()
        self.unpinned: deque[PromptImage] = deque()

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_tokens_left(self) -> int:
        return self.max_tokens - self.num_output_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_output_tokens > 0 and (
            self.is_sampling or self.num_scheduled == len(self.token_ids) - 1
        )

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Such a request computes its whole prompt, since the prefix cache holds no logits."""
        return self.num_prompt_logprobs is not None and self.num_output_tokens == 0

    @property
    def can_step(self) -> bool:
        return not (self.is_finished or self.is_sampling)

    @property
    def is_suspect(self) -> bool:
        """Whether this request may be what keeps killing workers."""
        return len(self.token_ids) < self._suspect_until

    @property
    def queue_order(self) -> tuple[bool, int]:
        """Suspects go first, since each must run alone."""
        return not self.is_suspect, self.priority

    def record_encoder_wait(self, is_waiting: bool) -> None:
        if self.awaits_encoder_since is not None:
            self._encoder_wait_s += time.monotonic() - self.awaits_encoder_since
        self.awaits_encoder_since = time.monotonic() if is_waiting else None

    def record_worker_loss(self) -> None:
        """Call it if a worker was lost while it had work for this request."""
        until = len(self.token_ids) + _SUSPICION_TOKENS
        if len(self.token_ids) < self._watched_until:
            self._suspect_until = until
        self._watched_until = until

    def reset(self) -> None:
        """Keep the tokens, and forget everything that the workers held or were computing."""
        self.num_in_flight, self.is_sampling = 0, False
        self.drafts, self.page_tables, self.pinned = [], [], deque()
        self.record_encoder_wait(False)

    def commit(
        self, sampled: list[int], num_drafts: int, logprobs: Sequence[TopLogprobs] = ()
    ) -> RequestOutput:
        """Append a step's tokens, up to the first one that ends the request.

        Raises `EyrieError`, and appends nothing, if the request's grammar has failed.
        """
        if self.logits_state:
            self.logits_state.advance(sampled)
        kept, finish_reason = self._cut_at_end(sampled)
        self.token_ids += kept
        info = []
        for at in range(len(kept)):
            is_drafted = at < len(sampled) - 1
            num_rejected = 0 if is_drafted else num_drafts - at
            info.append(TokenInfo(is_drafted, num_rejected, logprobs[at] if logprobs else None))
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        return RequestOutput(
            self.id,
            kept,
            info,
            finish_reason,
            prompt_logprobs=prompt_logprobs,
            encoder_wait_s=self._encoder_wait_s,
        )

    def _cut_at_end(self, sampled: list[int]) -> tuple[list[int], FinishReason | None]:
        for count, token_id in enumerate(sampled, 1):
            if token_id in self.stop_token_ids:
                return sampled[:count], "stop"
            if count == self.num_tokens_left:
                return sampled[:count], "length"
        return sampled, None
