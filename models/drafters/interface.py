"""The interface of a drafter: a batch's hidden states go in, and a few token ids come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from eyrie.models.attention import Span
from eyrie.models.backends.interface import Backend
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.multimodal import ImageEmbeddings
from eyrie.models.sampling import SamplingMetadata


@dataclass(frozen=True)
class DraftBlock:
    """A batch that the target has just run. Position i pairs its hidden states with token i+1.

    With a lookahead of k, each span has `num_redone + length + k - 1` of the `next_token_ids`. They
    start one after its first redone position, and are 0 where they are not yet known.
    """

    request_ids: Sequence[str]
    spans: Sequence[Span]
    num_redone: Sequence[int]  # positions before each span whose lookahead was not all known
    num_valid: Sequence[int]  # each span's tokens before its first rejected draft
    num_proposals: Sequence[int]
    aux_hidden_states: Tensor  # [tokens, auxiliary layers * the target's hidden size]
    next_token_ids: Tensor
    sampling: Sequence[SamplingMetadata]  # how the target will sample at each span's first draft
    images: ImageEmbeddings | None = None  # for `next_token_ids`, if the drafter takes them
    may_learn: Sequence[bool] = ()  # the span was sampled from, and its request is not private


class Drafter(Protocol):
    def propose(self, block: DraftBlock) -> list[list[int]]:
        """For each span, at most `num_proposals` token ids to follow its last valid next token.

        It is given every position, even where no drafts are wanted, so that its KV has no holes.
        """

    def resize_kv(self, num_pages: int) -> None:
        """Drops the cached KV."""


class DrafterPlan(Protocol):
    """A drafter that is known to fit its target, and is not yet loaded."""

    @property
    def name(self) -> str: ...

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        """The target's layers to read, ascending. Id k means the hidden states after k layers."""

    @property
    def reads_every_token(self) -> bool:
        """If not, it reads the target's hidden states only where a token is sampled."""

    @property
    def kv_size_per_token(self) -> int:
        """The number of elements that the drafter caches for each token."""

    @property
    def activation_size_per_token(self) -> int:
        """Those that are hidden states or convolutions' inputs, and so not in `kv_dtype`."""

    @property
    def attention_range(self) -> AttentionRange:
        """The earlier tokens whose pages the drafter reads."""

    @property
    def lookahead(self) -> int:
        """The number of later tokens that the drafter's KV at a position depends on."""

    @property
    def num_speculative_tokens(self) -> int: ...

    @property
    def max_draft_length(self) -> int:
        """The most drafts that the scheduler may choose by itself."""

    @property
    def min_draft_slots(self) -> int:
        """The slots after a step's last token that the drafter writes for any number of drafts."""

    def load(self, backend: Backend, num_pages: int, page_size: int) -> Drafter: ...
