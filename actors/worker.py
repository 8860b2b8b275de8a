"""The interface of a worker: a plain object that handles messages and sends others on."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from eyrie.cluster.messages import Batch, ImageSlice, Message, ScheduledSeq, StateStep
from eyrie.cluster.topology import Address
from eyrie.models.attention import Span
from eyrie.models.device import DeviceConfig
from eyrie.models.multimodal import ImageEmbeddings
from eyrie.models.recurrence import Snapshot, StateSpan

Tensors = Mapping[str, Tensor]


class Send(Protocol):
    def __call__(self, to: Address, message: Message, tensors: Tensors, /) -> None: ...


class Worker(Protocol):
    def handle(self, message: Message, tensors: Tensors) -> None: ...

    def forget(self) -> None:
        """Drop all cached state. The scheduler has emptied its caches after a recovery."""

    def resize_kv(self, num_pages: int, num_states: int = 1) -> None: ...


def spans_of(batch: Batch, cache_group: int) -> list[Span]:
    return [
        Span(
            seq.start,
            len(seq.token_ids),
            seq.pages(cache_group),
            seq.grids,
            bidirectional=seq.image_ranges,
            lora_id=seq.lora_id,
        )
        for seq in batch.seqs
    ]


def state_span_of(seq: ScheduledSeq) -> StateSpan:
    """A warm-up's sequences have no state of their own, and all write to slot 0."""
    step = seq.state or StateStep()
    first = seq.start - step.num_replayed
    checkpoints = sorted(Snapshot(at - first, slot) for at, slot in step.checkpoints.items())
    source = step.source if seq.start else None
    return StateSpan(
        len(seq.token_ids), source, step.slot, step.num_replayed, seq.num_drafts, checkpoints
    )


def place_embeddings(
    embeddings: Tensor, slices: list[ImageSlice], device_config: DeviceConfig
) -> ImageEmbeddings:
    return ImageEmbeddings(
        embeddings, device_config.indices([i for cut in slices for i in cut.indices])
    )
