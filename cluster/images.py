"""The ledger of the encoder's cache: a byte-bounded LRU, whose rows the encoder only stores."""

from collections import OrderedDict
from dataclasses import dataclass

from eyrie.cluster.messages import Encode, Encoded, Evict, Order
from eyrie.cluster.request import PromptImage


@dataclass
class _Entry:
    num_bytes: int
    num_pins: int = 0
    is_ready: bool = False


class ImageLedger:
    """An image is queued, then encoding, then ready. It takes up its room from the first pin.

    The encoder gets one image at a time, so one whose requests have all left is never started.
    An image being encoded is never evicted, so an `Evict` cannot overtake the rows it means.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.num_bytes = 0
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first
        self._queued: dict[bytes, Encode] = {}
        self._encoding: bytes | None = None
        self._evictions: list[Order] = []

    def __contains__(self, image: PromptImage) -> bool:
        return image.digest in self._entries

    @property
    def num_pins(self) -> int:
        return sum(entry.num_pins for entry in self._entries.values())

    def is_ready(self, image: PromptImage) -> bool:
        return self._entries[image.digest].is_ready

    def pin(self, image: PromptImage) -> bool:
        """Hold the image's rows, queueing it if it is new. False if pinned images leave no room."""
        if image not in self:
            if not self._make_room(image.num_bytes):
                return False
            self._entries[image.digest] = _Entry(image.num_bytes)
            self._queued[image.digest] = Encode(image.digest, image.data, len(image.positions))
            self.num_bytes += image.num_bytes
        self._entries[image.digest].num_pins += 1
        return True

    def unpin(self, image: PromptImage) -> None:
        entry = self._entries[image.digest]
        assert entry.num_pins > 0, "an image was unpinned twice"
        entry.num_pins -= 1
        self._entries.move_to_end(image.digest)
        if entry.num_pins == 0 and image.digest in self._queued:
            del self._queued[image.digest]
            self._forget(image.digest)

    def take_orders(self) -> list[Order]:
        """What the encoder must do to match the ledger. Evictions come first: they make room."""
        orders, self._evictions = self._evictions, []
        if self._encoding is None and self._queued:
            self._encoding = next(iter(self._queued))
            orders.append(self._queued.pop(self._encoding))
        return orders

    def settle(self, report: Encoded) -> None:
        """Take note of a finished encoding. A failed image is forgotten, with its pins."""
        self._encoding = None
        if report.error is None:
            self._entries[report.digest].is_ready = True
        else:
            self._forget(report.digest)

    def _make_room(self, num_bytes: int) -> bool:
        shortfall = self.num_bytes + num_bytes - self.capacity_bytes
        victims = []
        for digest, entry in self._entries.items():
            if shortfall <= 0:
                break
            if entry.is_ready and entry.num_pins == 0:
                victims.append(digest)
                shortfall -= entry.num_bytes
        if shortfall > 0:
            return False
        for digest in victims:
            self._forget(digest)
            self._evictions.append(Evict(digest))
        return True

    def _forget(self, digest: bytes) -> None:
        self.num_bytes -= self._entries.pop(digest).num_bytes
