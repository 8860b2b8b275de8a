"""Allocates KV pages, and indexes them for prefix caching. A page id holds on every worker.

A request has one page table for each cache group. Entry n of a table is the page for positions
n * page_size onwards. A sliding-window group releases the pages that its window has passed.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import msgspec

from eyrie.cluster.messages import StateStep
from eyrie.cluster.scheduler.config import CacheGroup, SchedulerConfig
from eyrie.cluster.scheduler.request import Request

# Stands in a page table for a released page. It is in every pool, and no attention reads it there.
NULL_PAGE = 0


class KVCacheManager:
    """A page is held by requests, or blank, or evictable: unheld, but still in the prefix index."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config, self._groups, self._page_size = config, config.cache_groups, config.page_size
        self._ref_counts = [0] * config.num_pages
        self._blank = list(reversed(range(config.num_pages)))  # a stack, to reuse warm memory first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[tuple[int, bytes], int] = {}  # by cache group and key
        self._key_of: dict[int, tuple[int, bytes]] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def num_held(self) -> int:
        return self._config.num_pages - self.num_free

    def is_prefix_coming(self, request: Request, others: Iterable[Request]) -> bool:
        """Whether one of `others` is yet to publish the first page that `request` would compute."""
        keys = self._reusable_keys(request)
        page = self._count_reusable_pages(keys)
        return page < len(keys) and any(
            self._keys(other, page, (page + 1) * self._page_size) == [keys[page]]
            for other in others
            if other.num_published_pages <= page
        )

    def allocate(self, request: Request, others: Iterable[Request]) -> int | None:
        """Give `request` its longest cached prefix, and pages for its other tokens and its drafts.

        A sliding-window group gets only as many as it needs at once. Returns the prefix's length in
        tokens, or None if that would leave the running `others` no room to grow.
        """
        keys = self._reusable_keys(request)
        num_cached = self._count_reusable_pages(keys)
        tables, prefix, num_new = [], list[int](), list[int]()
        for number, group in enumerate(self._groups):
            first = self._first_needed(group, num_cached)
            cached = [self._page_of[number, key] for key in keys[first:num_cached]]
            tables.append(array("i", [NULL_PAGE] * first + cached))
            prefix += cached
            num_new.append(self._prefill_length(request, group, first) - num_cached)
        num_evictable = sum(self._ref_counts[page] == 0 for page in prefix)
        if sum(num_new) + num_evictable + sum(map(self._headroom, others)) > self.num_free:
            return None
        for page in prefix:
            self._evictable.pop(page, None)
            self._ref_counts[page] += 1
        for table, count in zip(tables, num_new, strict=True):
            table.extend(self._take() for _ in range(count))
        request.page_tables, request.num_published_pages = tables, num_cached
        return num_cached * self._page_size

    def grow(self, request: Request, num_slots: int) -> bool:
        """Extend all of the request's page tables to `num_slots` positions, or else none."""
        length = -(-num_slots // self._page_size)
        if sum(max(0, length - len(table)) for table in request.page_tables) > self.num_free:
            return False
        for table in request.page_tables:
            table.extend(self._take() for _ in range(length - len(table)))
        return True

    def step_state(self, request: Request, start: int, end: int) -> StateStep | None:
        """For a step whose known tokens are these. Attention layers have no state but their KV."""
        return None

    def publish(self, request: Request, num_computed: int) -> None:
        """Index the pages that every worker has filled, and release those behind a window."""
        before, after = request.num_published_pages, num_computed // self._page_size
        if after <= before:
            return
        keys, request.num_published_pages = self._keys(request, before, num_computed), after
        for number, (group, table) in enumerate(
            zip(self._groups, request.page_tables, strict=True)
        ):
            for key, page in zip(keys, table[before:after], strict=False):
                if self._page_of.setdefault((number, key), page) == page:
                    self._key_of[page] = number, key
            for index in range(self._first_needed(group, before), self._first_needed(group, after)):
                self._release_page(table[index])
                table[index] = NULL_PAGE

    def release(self, request: Request) -> None:
        for group, table in zip(self._groups, request.page_tables, strict=True):
            # Last page first: it is then evicted before the pages that are needed to find it.
            for page in reversed(table[self._first_needed(group, request.num_published_pages) :]):
                self._release_page(page)
        request.page_tables = []

    def _prefill_length(self, request: Request, group: CacheGroup, first_page: int) -> int:
        """The length that prefill needs of a page table whose first held entry is `first_page`."""
        num_slots = len(request.token_ids) + self._config.max_draft_slots
        num_slots -= first_page * self._page_size
        return first_page + self._config.pages_needed_in(group, num_slots)

    def _headroom(self, request: Request) -> int:
        """A page for each group. In prefill, a window also needs back the pages that it freed."""
        if request.is_decoding:
            return len(self._groups)
        num_pages = 0
        for group, table in zip(self._groups, request.page_tables, strict=True):
            first = self._first_needed(group, request.num_published_pages)
            num_pages += max(1, self._prefill_length(request, group, first) - len(table))
        return num_pages

    def _first_needed(self, group: CacheGroup, num_full_pages: int) -> int:
        """The first page that a group still needs once a request has computed this many."""
        return group.first_attended(max(0, num_full_pages * self._page_size - 1)) // self._page_size

    def _count_reusable_pages(self, keys: Sequence[bytes]) -> int:
        return self._count_cached_pages(keys)

    def _count_cached_pages(self, keys: Sequence[bytes]) -> int:
        """The length of the longest prefix for which every group has the pages that it needs."""
        count = len(keys)
        while True:
            misses = (
                page
                for number, group in enumerate(self._groups)
                for page in range(self._first_needed(group, count), count)
                if (number, keys[page]) not in self._page_of
            )
            if (miss := next(misses, None)) is None:
                return count
            count = miss

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._ref_counts[page] = 1
        return page

    def _release_page(self, page: int) -> None:
        assert self._ref_counts[page] > 0, f"page {page} was released twice"
        self._ref_counts[page] -= 1
        if self._ref_counts[page] > 0:
            return
        if page in self._key_of:
            self._evictable[page] = None
        else:
            self._blank.append(page)

    def _reusable_keys(self, request: Request) -> list[bytes]:
        return self._keys(
            request, 0, 0 if request.needs_prompt_logprobs else len(request.token_ids)
        )

    def _keys(self, request: Request, first_page: int, num_tokens: int) -> list[bytes]:
        """The keys of the full pages within `num_tokens`, from `first_page` on.

        The drafter's KV depends on the tokens in its lookahead, so a key also covers those after
        its page. That also leaves every request at least one token to compute and sample from.
        """
        if not self._config.enable_prefix_caching:
            return []
        keys, lookahead = request.page_keys, self._config.lookahead
        num_pages = max(0, min(num_tokens, len(request.token_ids) - lookahead)) // self._page_size
        for page in range(len(keys), num_pages):
            start, end = page * self._page_size, (page + 1) * self._page_size + lookahead
            images = [(i.digest, i.positions[0]) for i in request.images if i.overlaps(start, end)]
            parent = (
                keys[-1] if keys else (request.cache_salt, request.lora and request.lora.digest)
            )
            content = (parent, request.token_ids[start:end], images)
            keys.append(hashlib.sha256(msgspec.msgpack.encode(content)).digest())
        return keys[first_page:num_pages]
