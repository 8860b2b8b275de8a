"""A batch from the coordinator's side: packed row by row, then awaited.

It has *returned* once its requests can step again, and *lands* once every worker is done with it.
The two differ when the drafter has only its own KV to fill, which nobody need wait for.
"""

from operator import attrgetter

from eyrie.cluster.messages import Batch, Fetch, ImageSlice, Order, Row
from eyrie.cluster.scheduler.encoder_cache import ImageLedger
from eyrie.cluster.scheduler.request import Request


class Flight:
    def __init__(self, ledger: ImageLedger, drafter_takes_images: bool, draft_length: int) -> None:
        self.draft_length = draft_length  # for its requests' next step
        self.requests: list[Request] = []
        self.rows: list[Row] = []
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
        is_drafted = self.proposals is not None or not any(row.num_proposals for row in self.rows)
        return self.has_verdict and is_drafted and not self.has_returned

    def add(self, request: Request, row: Row) -> None:
        self._images += self._cut_images(request, row.start, row.end)
        if self._drafter_takes_images:
            self._draft_images += self._cut_images(request, row.start + 1, row.end + 1)
        self.requests.append(request)
        self.rows.append(row)
        self.num_tokens += len(row.token_ids)

    def orders(self, batch_id: int) -> list[Order]:
        images = sorted(self._images, key=attrgetter("encoder"))
        draft_images = sorted(self._draft_images, key=attrgetter("encoder"))
        batch = Batch(batch_id, self.rows, images, draft_images)
        fetches = [
            Fetch(batch_id, _held_by(encoder, images), _held_by(encoder, draft_images), encoder)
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
