"""Decides which images each encoder caches. Each cache is an LRU that is bounded by bytes."""

from collections import OrderedDict
from dataclasses import dataclass

from eyrie.cluster.engine_messages import PromptImage
from eyrie.cluster.messages import Command, EncodeImage, EvictImage, ImageEncoded


@dataclass
class _Entry:
    num_bytes: int
    num_pins: int = 0
    is_ready: bool = False


class EncoderCacheManager:
    """An image is cached on one encoder. A new image goes to the least busy encoder with room."""

    def __init__(self, capacity_bytes: int, num_encoders: int = 1) -> None:
        self.capacity_bytes = capacity_bytes  # of each encoder
        self._caches = [_Cache(rank, capacity_bytes) for rank in range(num_encoders)]

    def __contains__(self, image: PromptImage) -> bool:
        return any(image.digest in cache.entries for cache in self._caches)

    @property
    def num_bytes(self) -> int:
        return sum(cache.num_bytes for cache in self._caches)

    @property
    def num_pins(self) -> int:
        return sum(entry.num_pins for cache in self._caches for entry in cache.entries.values())

    @property
    def is_busy(self) -> bool:
        return any(cache.encoding for cache in self._caches)

    def encoder_of(self, image: PromptImage) -> int:
        return self._cache_of(image.digest).rank

    def is_ready(self, image: PromptImage) -> bool:
        return self._cache_of(image.digest).entries[image.digest].is_ready

    def is_encoding(self, image: PromptImage) -> bool:
        return any(cache.encoding == image.digest for cache in self._caches)

    def pin(self, image: PromptImage) -> bool:
        """Keep the image cached, and queue it if it is new. Returns False if there is no room."""
        if image not in self:
            idlest_first = sorted(self._caches, key=lambda cache: (cache.backlog, cache.num_bytes))
            if not any(cache.enqueue(image) for cache in idlest_first):
                return False
        self._cache_of(image.digest).entries[image.digest].num_pins += 1
        return True

    def unpin(self, image: PromptImage) -> None:
        self._cache_of(image.digest).unpin(image.digest)

    def take_commands(self) -> list[Command]:
        return [command for cache in self._caches for command in cache.take_commands()]

    def finish_encoding(self, result: ImageEncoded) -> None:
        self._cache_of(result.digest).finish_encoding(result)

    def _cache_of(self, digest: bytes) -> "_Cache":
        return next(cache for cache in self._caches if digest in cache.entries)


class _Cache:
    """One encoder's cache. An image takes room while it is queued, encoding or ready.

    The encoder gets one image at a time, so an image whose requests have all left is never started.
    An image that is being encoded is never evicted, so an eviction cannot overtake its encoding.
    """

    def __init__(self, rank: int, capacity_bytes: int) -> None:
        self.rank, self._capacity_bytes = rank, capacity_bytes
        self.num_bytes = 0
        self.entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first
        self.encoding: bytes | None = None
        self._queued: dict[bytes, EncodeImage] = {}
        self._evictions: list[Command] = []

    @property
    def backlog(self) -> int:
        return len(self._queued) + (self.encoding is not None)

    def enqueue(self, image: PromptImage) -> bool:
        if not self._make_room(image.num_bytes):
            return False
        digest = image.digest
        self.entries[digest] = _Entry(image.num_bytes)
        self._queued[digest] = EncodeImage(
            digest,
            image.data,
            len(image.positions),
            self.rank,
            image.page,
            image.settings,
            image.num_frames,
            lora_id=image.lora_id,
        )
        self.num_bytes += image.num_bytes
        return True

    def unpin(self, digest: bytes) -> None:
        entry = self.entries[digest]
        assert entry.num_pins > 0, "an image was unpinned twice"
        entry.num_pins -= 1
        self.entries.move_to_end(digest)
        if entry.num_pins == 0 and digest in self._queued:
            del self._queued[digest]
            self._remove(digest)

    def take_commands(self) -> list[Command]:
        """The commands that bring the encoder up to date. Evictions come first, to make room."""
        commands, self._evictions = self._evictions, []
        if self.encoding is None and self._queued:
            self.encoding = next(iter(self._queued))
            commands.append(self._queued.pop(self.encoding))
        return commands

    def finish_encoding(self, result: ImageEncoded) -> None:
        """Mark the image as ready. If encoding failed, remove it together with its pins."""
        self.encoding = None
        if result.error is None:
            self.entries[result.digest].is_ready = True
        else:
            self._remove(result.digest)

    def _make_room(self, num_bytes: int) -> bool:
        shortfall = self.num_bytes + num_bytes - self._capacity_bytes
        victims = []
        for digest, entry in self.entries.items():
            if shortfall <= 0:
                break
            if entry.is_ready and entry.num_pins == 0:
                victims.append(digest)
                shortfall -= entry.num_bytes
        if shortfall > 0:
            return False
        for digest in victims:
            self._remove(digest)
            self._evictions.append(EvictImage(digest, self.rank))
        return True

    def _remove(self, digest: bytes) -> None:
        self.num_bytes -= self.entries.pop(digest).num_bytes
