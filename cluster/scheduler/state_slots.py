"""The slots for recurrent states, and the index of those that hold a checkpoint."""

from collections import OrderedDict


class StateSlots:
    """A checkpoint is the state at the end of a page, and has that page's key."""

    def __init__(self, num_slots: int) -> None:
        self._ref_counts = [0] * num_slots
        self._free = OrderedDict.fromkeys(range(num_slots))  # the next to be taken comes first
        self._slot_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    @property
    def num_held(self) -> int:
        return len(self._ref_counts) - len(self._free)

    def can_take(self, keeping: bytes | None = None) -> bool:
        """Whether there is a free slot besides that of the checkpoint with this key."""
        return len(self._free) > (keeping in self._slot_of and self._slot_of[keeping] in self._free)

    def take(self) -> int:
        slot, _ = self._free.popitem(last=False)
        if slot in self._key_of:
            del self._slot_of[self._key_of.pop(slot)]
        self._ref_counts[slot] = 1
        return slot

    def hold(self, key: bytes) -> int:
        slot = self._slot_of[key]
        self._free.pop(slot, None)
        self._ref_counts[slot] += 1
        return slot

    def publish(self, slot: int, key: bytes) -> None:
        if self._slot_of.setdefault(key, slot) == slot:
            self._key_of[slot] = key

    def release(self, slot: int) -> None:
        assert self._ref_counts[slot] > 0, f"state slot {slot} was released twice"
        self._ref_counts[slot] -= 1
        if self._ref_counts[slot] == 0:
            self._free[slot] = None
            self._free.move_to_end(slot, last=slot in self._key_of)

    def evict_first(self, key: bytes) -> None:
        """The checkpoint stays usable, but only until a slot is next taken."""
        if key in self._slot_of and self._slot_of[key] in self._free:
            self._free.move_to_end(self._slot_of[key], last=False)
