"""A batch from the coordinator's side: packed row by row, then awaited.

It has *returned* once its requests can step again, and *lands* once every worker is done with it.
The two differ when the drafter has only its own KV to fill, which nobody need wait for.
"""

from operator import attrgetter

from eyrie.cluster.messages import Batch, Command, FetchEmbeddings, ImageSlice, ScheduledSeq
from eyrie.cluster.scheduler.encoder_cache import EncoderCacheManager
from eyrie.cluster.scheduler.request import Request


class InFlightBatch:
    def __init__(
        self, ledger: EncoderCacheManager, drafter_takes_images: bool, draft_length: int
    ) -> None:
        self.draft_length = draft_length  # for its requests' next step
        self.requests: list[Request] = []
        self.seqs: list[ScheduledSeq] = []
        self.num_tokens = 0
        self.has_verdict = False
        self.proposals: list[list[int]] | None = None
        self.has_returned = False
        self.num_computed: list[int] = []  # by each request, once it has returned
        self._ledger, self._drafter_takes_images = ledger, drafter_takes_images
        self._images: list[ImageSlice] = []
        self._draft_images: list[ImageSlice] = []

    @property
    def can_return(self) -> bool:
        """A verdict and its proposal come from different workers, so either may arrive first."""
        is_drafted = self.proposals is not None or not any(seq.num_proposals for seq in self.seqs)
        return self.has_verdict and is_drafted and not self.has_returned

    def add(self, request: Request, seq: ScheduledSeq) -> None:
        self._images += self._cut_images(request, seq.start, seq.end)
        if self._drafter_takes_images:
            self._draft_images += self._cut_images(request, seq.start + 1, seq.end + 1)
        self.requests.append(request)
        self.seqs.append(seq)
        self.num_tokens += len(seq.token_ids)

    def commands(self, batch_id: int) -> list[Command]:
        images = sorted(self._images, key=attrgetter("encoder"))
        draft_images = sorted(self._draft_images, key=attrgetter("encoder"))
        batch = Batch(batch_id, self.seqs, images, draft_images)
        fetches = [
            FetchEmbeddings(
                batch_id, _held_by(encoder, images), _held_by(encoder, draft_images), encoder
            )
            for encoder in batch.encoders
        ]
        return [*fetches, batch]

    def _cut_images(self, request: Request, start: int, end: int) -> list[ImageSlice]:
        slices = (
            image.cut(start, end, self.num_tokens, self._ledger.encoder_of(image))
            for image in request.pinned
            if image.overlaps(start, end)
        )
        return [image_slice for image_slice in slices if image_slice.indices]


def _held_by(encoder: int, slices: list[ImageSlice]) -> list[ImageSlice]:
    return [image_slice for image_slice in slices if image_slice.encoder == encoder]
