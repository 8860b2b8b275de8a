"""The messages between the coordinator and the workers. Tensors travel beside them."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

Grid = tuple[int, ...]  # an image's first position, its height, its width and a video's times
TopLogprobs = list[tuple[int, float]]  # ids and logprobs: the sampled token, then the likeliest
RankedLogprobs = tuple[int, TopLogprobs]  # with the first token's rank, from 1


class _Record(Struct, frozen=True, array_like=True):
    pass


class _Message(_Record, frozen=True, tag=True):
    pass


class SamplingParams(_Record, frozen=True):
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0: no limit
    seed: int = 0
    min_p: float = 0.0
    num_top_logprobs: int | None = None  # None: no log-probabilities at all


class LogitsParams(_Record, frozen=True):
    """The changes to a sequence's logits before sampling, in the order that they are applied."""

    bias: dict[int, float] = {}
    banned_token_ids: list[int] = []
    banned_until: int = 0  # the first position at which the banned tokens may be sampled
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seen_ids: bytes = b""  # int32: the distinct tokens before the drafts that are penalised
    counts: bytes = b""  # int32: how often each was generated; 0 if it is only in the prompt
    masks: list[bytes] = []  # for each sampled position, a bit for each token that is allowed

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class StateStep(_Record, frozen=True):
    """How a step reads and advances a request's recurrent state, if the model has one.

    A stored state has passed only known tokens. What a step's drafts would add to it is kept beside
    it, and the next step first replays those that were accepted.
    """

    slot: int = 0  # the request's own, where the step leaves the state
    source: int = 0  # the slot that the step starts from; at position 0 it starts from zeros
    num_replayed: int = 0  # the accepted drafts, which are the tokens just before the step's own
    checkpoints: dict[int, int] = {}  # by position: a slot for the state of the tokens before it


class ScheduledSeq(_Record, frozen=True):
    """One request's part of a batch. It is complete, so workers keep no state per request.

    A sequence that reaches the request's newest token has `sampling`. A prefill chunk that stops
    short has `next_token_ids` instead: the known tokens after it, within the drafter's lookahead.
    """

    request_id: str
    token_ids: list[int]  # known tokens, then `num_drafts` drafts
    start: int  # the position of the first of them
    page_tables: list[bytes]  # int32, one for each cache group. Lists are slow to send and read.
    next_token_ids: list[int] = []
    sampling: SamplingParams | None = None
    num_drafts: int = 0
    num_proposals: int = 0  # drafts to make for the next step
    grids: tuple[Grid, ...] = ()  # the request's images, from which M-RoPE positions follow
    logits_params: LogitsParams | None = None
    # The tokens before `start` whose lookahead was not all known. The drafter computes them again.
    redone_token_ids: list[int] = []
    num_prompt_logprobs: int | None = None  # if set, the likeliest to list for each prompt token
    state: StateStep | None = None
    image_ranges: list[tuple[int, int]] = []  # the start and stop of each that must be whole
    is_private: bool = False  # it has a cache salt, so a drafter must not learn from it
    lora_id: int = 0  # of its adapter, or 0 for the base model

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def drafts(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.num_drafts :]

    @property
    def sampled_positions(self) -> range:
        """The positions to sample: one in place of each draft, and one after the last."""
        return range(self.end - self.num_drafts, self.end + 1)

    def count_valid(self, sampled: list[int]) -> int:
        """The number of `token_ids` before the first draft that the sampler rejected."""
        return len(self.token_ids) - self.num_drafts + len(sampled[1:])

    def pages(self, cache_group: int) -> Sequence[int]:
        return memoryview(self.page_tables[cache_group]).cast("i")


def pack_pages(pages: Iterable[int]) -> bytes:
    """One of a `ScheduledSeq`'s page tables."""
    return array("i", pages).tobytes()


class ImageSlice(_Record, frozen=True):
    """Consecutive embeddings of one cached image, with their tokens' indices in the batch."""

    digest: bytes
    first_embedding: int
    indices: list[int]
    encoder: int = 0  # the rank of the encoder that has the image


class Batch(_Message, frozen=True):
    """Coordinator to the first stage, and on from stage to stage. Slices are sorted by encoder."""

    id: int
    seqs: list[ScheduledSeq]
    images: list[ImageSlice]
    draft_images: list[ImageSlice]  # indexed as `DraftBlock.next_token_ids`
    defers_drafter: bool = False  # the drafter gets it with a later batch, and does not answer it

    @property
    def encoders(self) -> list[int]:
        """The ranks of the encoders that send embeddings for this batch."""
        return sorted({image.encoder for image in self.images + self.draft_images})


class ShardInput(_Message, frozen=True):
    """A stage's leader to its other shards. It then broadcasts these tensors to them."""

    batch: Batch
    tensors: list[tuple[str, str, list[int]]]  # the name, type and shape of each


class EncodeImage(_Message, frozen=True):
    """Coordinator to encoder: encode this file, and keep its embeddings until `EvictImage`."""

    digest: bytes
    data: bytes
    num_embeddings: int
    encoder: int = 0
    page: int = 0  # of the image file, not of the KV cache
    settings: dict[str, Any] = {}  # for the image processor
    num_frames: int = 0  # of a video, if the file holds a group of them
    lora_id: int = 0


class EvictImage(_Message, frozen=True):
    """Coordinator to encoder."""

    digest: bytes
    encoder: int = 0


class FetchEmbeddings(_Message, frozen=True):
    """Coordinator to encoder, and on to the first stage with the embeddings that it names."""

    batch_id: int
    images: list[ImageSlice]
    draft_images: list[ImageSlice]
    encoder: int = 0


class ImageEncoded(_Message, frozen=True):
    """Encoder to coordinator."""

    digest: bytes
    error: str | None = None


class SamplerOutput(_Message, frozen=True):
    """Last stage to coordinator: each sequence's accepted drafts, and then the next token."""

    batch_id: int
    token_ids: list[list[int]]  # empty for a sequence without `sampling`
    logprobs: dict[int, list[TopLogprobs]] = {}  # by the index of each sequence that asked for them
    prompt_logprobs: dict[int, list[RankedLogprobs]] = {}  # likewise; from its second token on


class DraftInput(_Message, frozen=True):
    """Last stage to drafter, with the auxiliary hidden states."""

    batch: Batch
    token_ids: list[list[int]]


class DraftOutput(_Message, frozen=True):
    """Drafter to coordinator: each sequence's drafts for its next step."""

    batch_id: int
    token_ids: list[list[int]]


class Examples(_Message, frozen=True):
    """Drafter to learner, with the tensors `token_ids.N` and `states.N` of each ended request."""

    num_prompt_tokens: list[int]


class Halt(_Message, frozen=True):
    """Stop handling messages. Coordinator to any worker, and a leader to its other shards."""


Command = Batch | EncodeImage | EvictImage | FetchEmbeddings
Result = ImageEncoded | SamplerOutput | DraftOutput
Message = Command | Result | ShardInput | DraftInput | Examples | Halt
