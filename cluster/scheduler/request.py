"""A request as the scheduler sees it: known tokens, computed tokens, and what it holds."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from eyrie.cluster.messages import Grid, ImageSlice, SamplingParams, TopLogprobs
from eyrie.cluster.scheduler.logits_state import LogitsState
from eyrie.cluster.scheduler.ngram import NgramProposer

FinishReason = Literal["stop", "length"]

# Anyone may be in flight when a worker is lost. Twice within so many tokens is suspicious.
_PROBATION_TOKENS = 16


@dataclass(frozen=True)
class PromptImage:
    """An image at its place in a prompt."""

    digest: bytes  # of the file, the page, the settings and the request's salt
    data: bytes = field(repr=False)  # the file, kept in case its rows are evicted and needed again
    positions: Sequence[int]  # the prompt position of each encoder row, ascending
    num_bytes: int  # of its rows in the encoder's cache
    grid: tuple[int, int] | None = None  # height and width, if its rotary positions follow them
    page: int = 0  # of the image file, not of the KV cache
    settings: dict[str, Any] = field(default_factory=dict)  # for the image processor
    is_scaled_down: bool = False  # to fit the context or the encoder's cache

    def overlaps(self, start: int, end: int) -> bool:
        return self.positions[0] < end and start <= self.positions[-1]

    def cut(self, start: int, end: int, offset: int, encoder: int) -> ImageSlice:
        """The rows at positions `start` to `end`, for a chunk packed from index `offset`."""
        first, stop = bisect_left(self.positions, start), bisect_left(self.positions, end)
        indices = [position - start + offset for position in self.positions[first:stop]]
        return ImageSlice(self.digest, first, indices, encoder)


class TokenInfo(NamedTuple):
    """How one token of the answer came about."""

    is_drafted: bool
    num_rejected: int  # drafts that were dropped at it
    ranking: TopLogprobs | None


@dataclass(eq=False)
class Request:
    id: str
    token_ids: list[int] = field(repr=False)  # the prompt, then every committed token
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_token_ids: frozenset[int] = frozenset()
    images: Sequence[PromptImage] = ()
    logits_state: LogitsState | None = None
    cache_salt: str = field(default="", repr=False)  # only requests with one salt share pages

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)
        self.grids: tuple[Grid, ...] = tuple(
            (image.positions[0], *image.grid) for image in self.images if image.grid
        )
        self.num_cached_tokens = 0  # prompt tokens that the prefix cache supplied
        self.notes: deque[TokenInfo] = deque()  # until they are read
        self.is_finished = False
        self.started_at: float | None = None  # when it first left the queue
        self._watched_until = self._suspect_until = 0  # in tokens

        self.num_scheduled = 0  # positions whose KV is written, or will be by a batch in flight
        self.num_flights = 0  # batches in flight that name this request
        self.is_sampling = False  # one of them will extend it, so there is nothing to schedule
        self.drafts: list[int] = []
        self.echo = NgramProposer()
        self.judged_at = 0.0  # when its last verdict came, by the pacer's clock

        self.pages: list[int] = []
        self.page_keys: list[bytes] = []
        self.num_published_pages = 0

        # The images still to be read, in prompt order: first those pinned, then the rest.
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
    def can_step(self) -> bool:
        return not (self.is_finished or self.is_sampling)

    @property
    def is_suspect(self) -> bool:
        return len(self.token_ids) < self._suspect_until

    def note_loss(self) -> None:
        """A worker was lost while the request was in hand."""
        until = len(self.token_ids) + _PROBATION_TOKENS
        if len(self.token_ids) < self._watched_until:
            self._suspect_until = until
        self._watched_until = until

    def start_over(self) -> None:
        """Keep its tokens, and nothing that a worker had a part in."""
        self.num_flights, self.is_sampling = 0, False
        self.drafts, self.pages, self.pinned = [], [], deque()

    def commit(
        self, run: list[int], num_drafts: int, rankings: Sequence[TopLogprobs] = ()
    ) -> tuple[list[int], FinishReason | None]:
        """Append an accepted run up to the first token that ends the request, if one does.

        Raises `EyrieError`, and appends nothing, if the request's grammar has failed.
        """
        if self.logits_state:
            self.logits_state.advance(run)
        kept, finish_reason = self._cut_at_end(run)
        self.token_ids += kept
        for at in range(len(kept)):
            is_drafted = at < len(run) - 1
            num_rejected = 0 if is_drafted else num_drafts - at
            self.notes.append(
                TokenInfo(is_drafted, num_rejected, rankings[at] if rankings else None)
            )
        return kept, finish_reason

    def _cut_at_end(self, run: list[int]) -> tuple[list[int], FinishReason | None]:
        for count, token_id in enumerate(run, 1):
            if token_id in self.stop_token_ids:
                return run[:count], "stop"
            if count == self.num_tokens_left:
                return run[:count], "length"
        return run, None
