"""KV pages and recurrent states together, for a model with both attention and recurrent layers.

A state sums up every token before it, and is as large as dozens of pages. So a running request has
one, and a prefix hit needs a *checkpoint*: a copy that was made at the end of a page. Checkpoints
are made only where another request is likely to go on from, and only if a slot is free.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from eyrie.cluster.messages import StateStep
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.scheduler.kv_cache import KVCacheManager
from eyrie.cluster.scheduler.request import Request
from eyrie.cluster.scheduler.state_slots import StateSlots


@dataclass
class _RequestState:
    """A checkpoint is named by its number of pages here."""

    slot: int
    position: int  # the tokens that the state has passed, once the steps in flight have run
    source: int | None  # the slot of the prefix hit, held until the first step has read it
    wanted: set[int]  # checkpoints to make in the prompt
    rolling_from: int  # each later page gets a checkpoint too, which supersedes the one before
    unpublished: dict[int, int] = field(default_factory=dict)  # slots that steps are filling
    has_stepped: bool = False


class HybridCacheManager(KVCacheManager):
    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self.states = StateSlots(config.num_states)
        self._state_of: dict[Request, _RequestState] = {}

    def is_prefix_coming(self, request: Request, others: Iterable[Request]) -> bool:
        """If so, the request that computes the prefix is also asked for a checkpoint at its end."""
        keys = self._reusable_keys(request)
        num_cached, is_coming = self._count_reusable_pages(keys), False
        for other in others:
            num_shared = _common_length(keys, self._keys(other, 0, len(other.token_ids)))
            if num_shared > max(num_cached, other.num_published_pages):
                self._state_of[other].wanted.add(num_shared)
                is_coming = True
        return is_coming

    def allocate(self, request: Request, others: Iterable[Request]) -> int | None:
        keys = self._reusable_keys(request)
        num_pages = self._count_reusable_pages(keys)
        hit = keys[num_pages - 1] if num_pages else None
        # Where an earlier prompt parted from this one, a later one may do so too.
        fork = self._count_cached_pages(keys)
        if not self.states.can_take(keeping=hit):
            return None
        if (num_cached := super().allocate(request, others)) is None:
            return None
        source = self.states.hold(hit) if hit else None
        # The next turn of a chat may lack the few tokens with which the template opens an answer.
        prompt_end = self._last_page_within(request.num_prompt_tokens - self._page_size // 2)
        wanted = {fork, prompt_end}
        if request.images:  # for another question about the same images
            wanted.add(self._last_page_within(request.images[-1].extent.stop))
        rolling_from = max(prompt_end + 1, self._last_page_within(len(request.token_ids)))
        slot = self.states.take()
        self._state_of[request] = _RequestState(slot, num_cached, source, wanted, rolling_from)
        return num_cached

    def step_state(self, request: Request, start: int, end: int) -> StateStep:
        state, checkpoints = self._state_of[request], {}
        for page in range(state.position // self._page_size + 1, end // self._page_size + 1):
            is_wanted = page in state.wanted or page >= state.rolling_from
            if is_wanted and self._config.enable_prefix_caching and self.states.can_take():
                state.unpublished[page] = checkpoints[page * self._page_size] = self.states.take()
        source = state.slot if state.has_stepped or state.source is None else state.source
        step = StateStep(state.slot, source, start - state.position, checkpoints)
        state.position, state.has_stepped = end, True
        return step

    def publish(self, request: Request, num_computed: int) -> None:
        super().publish(request, num_computed)
        state = self._state_of[request]
        if state.source is not None:
            self.states.release(state.source)
            state.source = None
        for page in [page for page in state.unpublished if page <= request.num_published_pages]:
            slot = state.unpublished.pop(page)
            self.states.publish(slot, request.page_keys[page - 1])
            self.states.release(slot)
            if page > state.rolling_from and page - 1 not in state.wanted:
                self.states.evict_first(request.page_keys[page - 2])

    def release(self, request: Request) -> None:
        super().release(request)
        state = self._state_of.pop(request)
        for slot in (state.source, *state.unpublished.values(), state.slot):
            if slot is not None:
                self.states.release(slot)

    def _count_reusable_pages(self, keys: Sequence[bytes]) -> int:
        """The longest prefix that has both its pages and a checkpoint."""
        count = self._count_cached_pages(keys)
        while count and keys[count - 1] not in self.states:
            count = next((n for n in range(count, 0, -1) if keys[n - 1] in self.states), 0)
            count = self._count_cached_pages(keys[:count])
        return count

    def _last_page_within(self, num_tokens: int) -> int:
        """The last page whose key depends on no token after these."""
        return max(0, num_tokens - self._config.lookahead) // self._page_size


def _common_length(keys: Sequence[bytes], other_keys: Sequence[bytes]) -> int:
    """A key covers all the keys before it, so the lists differ everywhere after they first do."""
    pages = range(min(len(keys), len(other_keys)))
    return bisect_left(pages, True, key=lambda page: keys[page] != other_keys[page])
