"""Keeps what a decoder has made of recent files."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

_ENTRY_BYTES = 1024  # so that small entries are bounded too

T = TypeVar("T")


class FileCache(Generic[T]):
    """An LRU that is bounded by bytes."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._num_bytes = capacity_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._locks = WeakValueDictionary[Hashable, asyncio.Lock]()

    def lock(self, key: Hashable) -> asyncio.Lock:
        """Requests that come together wait for the first, and then find its result."""
        return self._locks.setdefault(key, asyncio.Lock())

    def get(self, key: Hashable) -> T | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: T, num_bytes: int = 0) -> None:
        num_bytes += _ENTRY_BYTES
        if key in self._entries or num_bytes > self._capacity_bytes:
            return
        self._entries[key] = value, num_bytes
        self._num_bytes += num_bytes
        while self._num_bytes > self._capacity_bytes:
            _, (_, freed) = self._entries.popitem(last=False)
            self._num_bytes -= freed
