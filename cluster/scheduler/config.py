"""The scheduler's limits, and the KV pages that a request needs under them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eyrie.cluster.engine_messages import PromptImage
from eyrie.cluster.errors import RequestError


class CacheGroup(NamedTuple):
    """Layers that share a page table. With neither field set, they have full attention."""

    window: int | None = None  # a token attends to this many tokens, counting itself
    block: int | None = None  # a token attends only within its own block of this size

    def first_attended(self, position: int) -> int:
        if self.window:
            return max(0, position - self.window + 1)
        return position - position % self.block if self.block else 0


@dataclass(frozen=True)
class SchedulerConfig:
    num_pages: int
    page_size: int
    encoder_cache_bytes: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_speculative_tokens: int = 0
    adaptive_draft_length: bool = False  # if set, `num_speculative_tokens` is only the maximum
    enable_prefix_caching: bool = True
    num_encoders: int = 1
    prompt_lookup: bool = True  # copies replace the drafter's tokens where the text repeats itself
    max_copy_length: int = 0  # a copy may go on past the drafter's length, up to this
    step_cost_tokens: int = 4  # reading the weights takes as long as computing this many tokens
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    lookahead: int = 1  # the drafter's KV at a position depends on this many later tokens
    min_draft_slots: int = 0  # a drafter that writes a whole block needs these for any drafts
    # If set, an image's tokens see each other, so no chunk ends inside one. None has more tokens.
    whole_image_tokens: int = 0
    num_states: int = 0  # slots for recurrent states; 0 if the model has only attention
    may_defer_drafter: bool = True  # one that learns must see a request's steps before it ends

    @property
    def max_step_tokens(self) -> int:
        """A batch passes its token budget only to finish an image that must be whole."""
        return self.max_num_batched_tokens + max(0, self.whole_image_tokens - 1)

    @property
    def max_drafts(self) -> int:
        """The most that one step verifies for a request."""
        return max(self.num_speculative_tokens, self.max_copy_length * self.prompt_lookup)

    @property
    def max_draft_slots(self) -> int:
        """The positions that the drafter may write after a step's last."""
        return max(self.num_speculative_tokens, self.min_draft_slots)

    @property
    def capacity_tokens(self) -> int:
        """The tokens that the KV cache holds while no request has outgrown a sliding window."""
        return self.num_pages // len(self.cache_groups) * self.page_size

    @property
    def max_request_tokens(self) -> int:
        """The longest request that the KV cache can serve."""
        return bisect_right(range(1, 2**31), self.num_pages, key=self.pages_needed)

    def pages_needed(self, num_tokens: int) -> int:
        """The most pages that a request of this length needs at once, with room for drafts."""
        num_slots = num_tokens + self.max_draft_slots
        return sum(self.pages_needed_in(group, num_slots) for group in self.cache_groups)

    def pages_needed_in(self, group: CacheGroup, num_slots: int) -> int:
        """A window needs pages for itself and for one step. It slides a whole page at a time."""
        if reach := group.window or group.block:
            step = self.max_step_tokens + self.max_draft_slots + self.lookahead - 1
            num_slots = min(num_slots, reach + step + 2 * self.page_size)
        return -(-num_slots // self.page_size)

    def check_fits(self, num_tokens: int, images: Sequence[PromptImage]) -> None:
        """Refuse a request that could not run even alone, as it would block the queue for ever."""
        if self.pages_needed(num_tokens) > self.num_pages:
            raise RequestError(
                f"the request needs {num_tokens} tokens of KV cache, which holds "
                f"{self.max_request_tokens}; shorten it or raise --kv-cache-memory-bytes"
            )
        for number, image in enumerate(images):
            if 0 < self.whole_image_tokens < len(image.extent):
                raise RequestError(
                    f"an image has {len(image.extent)} tokens, but this model takes at most "
                    f"{self.whole_image_tokens} for each"
                )
            stop = image.positions[-1] + self.lookahead + 1
            sizes = {i.digest: i.num_bytes for i in images[number:] if i.positions[0] < stop}
            if (num_bytes := sum(sizes.values())) > self.encoder_cache_bytes:
                what = "an image needs"
                if len(sizes) > 1:
                    what = f"{len(sizes)} adjacent images, which the drafter reads together, need"
                raise RequestError(
                    f"{what} {num_bytes} bytes of encoder cache, which holds "
                    f"{self.encoder_cache_bytes}; raise --encoder-cache-memory-bytes"
                )
