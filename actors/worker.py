"""What every worker is: a plain object that is handed messages, and sends others on."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from eyrie.cluster.messages import Batch, ImageSlice, Message
from eyrie.cluster.topology import Address
from eyrie.models.device import Placement
from eyrie.models.kv_cache import Span
from eyrie.models.multimodal import ImageRows

Tensors = Mapping[str, Tensor]


class Send(Protocol):
    def __call__(self, to: Address, message: Message, tensors: Tensors, /) -> None: ...


class Worker(Protocol):
    def handle(self, message: Message, tensors: Tensors) -> None: ...

    def forget(self) -> None:
        """Drop whatever the coordinator's ledgers knew of. They are empty again."""

    def resize_kv(self, num_pages: int) -> None: ...


def spans_of(batch: Batch) -> list[Span]:
    return [Span(row.start, len(row.token_ids), row.pages, row.grids) for row in batch.rows]


def place_rows(rows: Tensor, slices: list[ImageSlice], placement: Placement) -> ImageRows:
    return ImageRows(rows, placement.indices([i for cut in slices for i in cut.indices]))
