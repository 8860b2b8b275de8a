"""The ledger of KV pages and the prefix index. A page id means the same on every worker."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

import msgspec

from eyrie.cluster.scheduler.request import Request


class KVCacheManager:
    """Each page is held by requests, blank, or idle: unheld, but still in the prefix index."""

    def __init__(
        self, num_pages: int, page_size: int, *, enable_prefix_caching: bool = True
    ) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self._enable_prefix_caching = enable_prefix_caching
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))  # a stack, so warm memory is reused first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_held(self) -> int:
        return self.num_pages - self.num_free

    def is_about_to_gain(self, request: Request, others: Iterable[Request]) -> bool:
        """Whether one of `others` is yet to publish the first page that `request` would compute."""
        keys = self._keys(request, 0, len(request.token_ids))
        page = next((n for n, key in enumerate(keys) if key not in self._page_of), None)
        return page is not None and any(
            self._keys(other, page, (page + 1) * self.page_size) == [keys[page]]
            for other in others
            if other.num_published_pages <= page
        )

    def admit(self, request: Request, num_slots: int, spare_pages: int) -> int | None:
        """Give `request` its longest known prefix and room for `num_slots` positions in all.

        Returns the prefix's length in tokens, or None if fewer than `spare_pages` would be left.
        """
        keys = self._keys(request, 0, len(request.token_ids))
        prefix = [self._page_of[key] for key in takewhile(self._page_of.__contains__, keys)]
        num_shared = sum(self._holders[page] > 0 for page in prefix)
        if self._num_pages_for(num_slots) - num_shared + spare_pages > self.num_free:
            return None
        for page in prefix:
            self._idle.pop(page, None)
            self._holders[page] += 1
        request.pages = prefix
        request.num_published_pages = len(prefix)
        self.grow(request, num_slots)
        return request.num_published_pages * self.page_size

    def grow(self, request: Request, num_slots: int) -> bool:
        """Extend the request's pages to `num_slots` positions. All or nothing."""
        num_missing = self._num_pages_for(num_slots) - len(request.pages)
        if num_missing > self.num_free:
            return False
        request.pages += [self._take() for _ in range(num_missing)]
        return True

    def publish(self, request: Request, num_computed: int) -> None:
        """Index the pages that the target and the drafter have both filled for good."""
        for key in self._keys(request, request.num_published_pages, num_computed):
            page = request.pages[request.num_published_pages]
            request.num_published_pages += 1
            if self._page_of.setdefault(key, page) == page:
                self._key_of[page] = key

    def release(self, request: Request) -> None:
        # Tail first: it is then evicted before the head, without which it could not be found.
        while request.pages:
            page = request.pages.pop()
            assert self._holders[page] > 0, f"page {page} was released twice"
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def _num_pages_for(self, num_slots: int) -> int:
        return -(-num_slots // self.page_size)

    def _keys(self, request: Request, first_page: int, num_tokens: int) -> list[bytes]:
        """The keys of the full pages within `num_tokens`, from `first_page` on.

        The drafter's row i is built from token i+1, so a key also covers the token after its
        page. That also leaves every request at least one token to compute, and to sample from.
        """
        if not self._enable_prefix_caching:
            return []
        keys = request.page_keys
        num_pages = min(num_tokens, len(request.token_ids) - 1) // self.page_size
        for page in range(len(keys), num_pages):
            start, end = page * self.page_size, (page + 1) * self.page_size + 1
            images = [(i.digest, i.positions[0]) for i in request.images if i.overlaps(start, end)]
            parent = keys[-1] if keys else request.cache_salt
            content = (parent, request.token_ids[start:end], images)
            keys.append(hashlib.sha256(msgspec.msgpack.encode(content)).digest())
        return keys[first_page:num_pages]
