"""One batch from the scheduler's side: filled sequence by sequence, and then awaited.

Its requests *resume* once the results that their next step needs have arrived. The batch *retires*
once every worker is done with it. That is later if the drafter has only its own KV to fill. A batch
that defers the drafter retires without it, since the drafter sees that batch before any later one.
"""

from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter

from eyrie.cluster.messages import Batch, Command, FetchEmbeddings, ImageSlice, ScheduledSeq
from eyrie.cluster.scheduler.encoder_cache import EncoderCacheManager
from eyrie.cluster.scheduler.request import Request


class InFlightBatch:
    def __init__(
        self,
        encoder_cache: EncoderCacheManager,
        image_lookahead: int,
        draft_length: int,
        may_defer_drafter: bool,
    ) -> None:
        """`image_lookahead` is the drafter's lookahead if it takes image embeddings, or else 0."""
        self.draft_length = draft_length  # for its requests' next step
        self.defers_drafter = may_defer_drafter and draft_length == 0
        self.requests: list[Request] = []
        self.seqs: list[ScheduledSeq] = []
        self.num_tokens = 0
        self.is_sampled = False
        self.proposals: list[list[int]] | None = None
        self.has_resumed = False
        # Known once they have resumed: each request's positions that no worker will write again.
        self.num_computed: list[int] = []
        self._encoder_cache, self._image_lookahead = encoder_cache, image_lookahead
        self._num_drafter_tokens = 0
        self._images: list[ImageSlice] = []
        self._draft_images: list[ImageSlice] = []

    @property
    def can_resume(self) -> bool:
        """The sampler's and the drafter's outputs may arrive in either order."""
        is_drafted = self.proposals is not None or not any(seq.num_proposals for seq in self.seqs)
        return self.is_sampled and is_drafted and not self.has_resumed

    def add(self, request: Request, seq: ScheduledSeq) -> None:
        self._images += self._slice_images(request, range(seq.start, seq.end), self.num_tokens)
        if self._image_lookahead:
            read = range(seq.start - len(seq.redone_token_ids) + 1, seq.end + self._image_lookahead)
            self._draft_images += self._slice_images(request, read, self._num_drafter_tokens)
            self._num_drafter_tokens += len(read)
        self.defers_drafter &= seq.sampling is not None and not self._draft_images
        self.requests.append(request)
        self.seqs.append(seq)
        self.num_tokens += len(seq.token_ids)

    def commands(self, batch_id: int) -> list[Command]:
        images = sorted(self._images, key=attrgetter("encoder"))
        draft_images = sorted(self._draft_images, key=attrgetter("encoder"))
        batch = Batch(batch_id, self.seqs, images, draft_images, self.defers_drafter)
        fetches = [
            FetchEmbeddings(batch_id, _held_by(rank, images), _held_by(rank, draft_images), rank)
            for rank in batch.encoders
        ]
        return [*fetches, batch]

    def _slice_images(self, request: Request, read: range, offset: int) -> Iterator[ImageSlice]:
        """The embeddings at the positions in `read`, which are indexed from `offset` on."""
        for image in request.pinned:
            first, stop = (bisect_left(image.positions, at) for at in (read.start, read.stop))
            if indices := [at - read.start + offset for at in image.positions[first:stop]]:
                yield ImageSlice(
                    image.digest, first, indices, self._encoder_cache.encoder_of(image)
                )


def _held_by(encoder: int, slices: list[ImageSlice]) -> list[ImageSlice]:
    return [image_slice for image_slice in slices if image_slice.encoder == encoder]
