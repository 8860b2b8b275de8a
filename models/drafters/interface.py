"""What the cluster asks of any drafter: a block of features in, a few token ids out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from eyrie.models.attention import Span
from eyrie.models.backends.interface import Backend
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.multimodal import ImageEmbeddings


@dataclass(frozen=True)
class DraftBlock:
    """A batch that the target has just run. Row i pairs its features at i with token i+1."""

    request_ids: Sequence[str]
    spans: Sequence[Span]
    num_valid: Sequence[int]  # each span's rows before its first rejected draft
    num_proposals: Sequence[int]
    aux_hidden_states: Tensor  # [tokens, boundaries * target width]
    next_token_ids: Tensor  # [tokens]
    images: ImageEmbeddings | None = (
        None  # for `next_token_ids`; only if the drafter declares support
    )


class Drafter(Protocol):
    def propose(self, block: DraftBlock) -> list[list[int]]:
        """For each span, at most `num_proposals` target ids to follow its last valid next token.

        It is called for every batch, also one that wants no proposals, so its KV has no holes.
        """

    def resize_kv(self, num_pages: int) -> None:
        """What was cached is lost."""


class DrafterPlan(Protocol):
    """A drafter that is known to fit its target, and is not yet loaded."""

    @property
    def name(self) -> str: ...

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        """The layer boundaries of the target to tap, ascending."""

    @property
    def kv_size_per_token(self) -> int:
        """Numbers that it caches for each token."""

    @property
    def attention_range(self) -> AttentionRange:
        """The earlier tokens whose pages the drafter reads."""

    @property
    def num_speculative_tokens(self) -> int: ...

    def load(self, backend: Backend, num_pages: int, page_size: int) -> Drafter: ...
