"""The interface of a worker: a plain object that handles messages and sends others on."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from eyrie.cluster.messages import Batch, ImageSlice, Message
from eyrie.cluster.topology import Address
from eyrie.models.attention import Span
from eyrie.models.device import DeviceConfig
from eyrie.models.multimodal import ImageEmbeddings

Tensors = Mapping[str, Tensor]


class Send(Protocol):
    def __call__(self, to: Address, message: Message, tensors: Tensors, /) -> None: ...


class Worker(Protocol):
    def handle(self, message: Message, tensors: Tensors) -> None: ...

    def forget(self) -> None:
        """Drop all cached state. The scheduler has emptied its caches after a recovery."""

    def resize_kv(self, num_pages: int) -> None: ...


def spans_of(batch: Batch, cache_group: int) -> list[Span]:
    return [
        Span(seq.start, len(seq.token_ids), seq.page_tables[cache_group], seq.grids)
        for seq in batch.seqs
    ]


def place_embeddings(
    embeddings: Tensor, slices: list[ImageSlice], device_config: DeviceConfig
) -> ImageEmbeddings:
    return ImageEmbeddings(
        embeddings, device_config.indices([i for cut in slices for i in cut.indices])
    )
