"""A bound on the memory that open requests hold: their bodies, image files and tokens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from eyrie.actors import process
from eyrie.cluster.engine_messages import NewRequest
from eyrie.cluster.errors import BusyError, RequestError

_TOKEN_BYTES = 40  # a Python integer, and its place in a list


def _size_by_file(requests: Sequence[NewRequest]) -> dict[int, int]:
    """By identity: choices share their files, and so do requests about one cached video or PDF."""
    return {id(image.data): len(image.data) for request in requests for image in request.images}


def _token_bytes(requests: Sequence[NewRequest]) -> int:
    return _TOKEN_BYTES * sum(len(request.token_ids) for request in requests)


class MemoryBudget:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes, self.used_bytes = capacity_bytes, 0
        self._trimmer = process.Trimmer()
        self._num_holders = Counter[int]()  # of each file

    def count_bytes(self, requests: Sequence[NewRequest]) -> int:
        """What holding these requests would add."""
        return _token_bytes(requests) + self._unheld_bytes(_size_by_file(requests))

    @contextmanager
    def holding(self, requests: Sequence[NewRequest]) -> Iterator[None]:
        """Counts admitted requests. A file counts once, until its last holder ends."""
        files = _size_by_file(requests)
        with self.reserve(_token_bytes(requests)) as reservation:
            self.used_bytes += self._unheld_bytes(files)
            self._num_holders.update(files.keys())
            try:
                yield
            finally:
                self._num_holders -= Counter(files.keys())
                reservation.num_bytes += self._unheld_bytes(files)  # it frees these with its own

    def _unheld_bytes(self, files: dict[int, int]) -> int:
        return sum(size for file, size in files.items() if file not in self._num_holders)

    @contextmanager
    def reserve(self, num_bytes: int = 0) -> Iterator["Reservation"]:
        """`num_bytes` are in memory already and were checked earlier, so they are never refused."""
        reservation = Reservation(self, num_bytes)
        self.used_bytes += num_bytes
        try:
            yield reservation
        finally:
            self.used_bytes -= reservation.num_bytes
            self._trimmer.note_freed(reservation.num_bytes)


class Reservation:
    """One request's part of the budget."""

    def __init__(self, budget: MemoryBudget, num_bytes: int) -> None:
        self._budget, self.num_bytes = budget, num_bytes

    def check(self, num_bytes: int) -> None:
        """Refuse the request unless it could hold this many bytes in all."""
        capacity, others = self._budget.capacity_bytes, self._budget.used_bytes - self.num_bytes
        if num_bytes > capacity:
            raise RequestError(
                f"the request takes {num_bytes:,} bytes of memory, but --request-memory-bytes "
                f"allows {capacity:,} for all requests together",
                413,
            )
        if others + num_bytes > capacity:
            raise BusyError(
                f"open requests hold {others:,} of the {capacity:,} bytes that "
                "--request-memory-bytes allows; try again shortly"
            )

    def resize(self, num_bytes: int) -> None:
        if num_bytes > self.num_bytes:
            self.check(num_bytes)
        self._budget.used_bytes += num_bytes - self.num_bytes
        self.num_bytes = num_bytes

    def grow(self, num_bytes: int) -> None:
        self.resize(self.num_bytes + num_bytes)
