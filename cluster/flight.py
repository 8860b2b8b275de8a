"""A batch from the coordinator's side: packed row by row, then awaited."""

from eyrie.cluster.messages import Batch, Fetch, ImageSlice, Order, Row
from eyrie.cluster.request import Request


class Flight:
    def __init__(self, drafter_takes_images: bool) -> None:
        self.requests: list[Request] = []
        self.rows: list[Row] = []
        self.num_tokens = 0
        self.has_verdict = False
        self.proposals: list[list[int]] | None = None
        self._drafter_takes_images = drafter_takes_images
        self._images: list[ImageSlice] = []
        self._draft_images: list[ImageSlice] = []

    def add(self, request: Request, row: Row) -> None:
        self._images += self._cut_images(request, row.start, row.end)
        if self._drafter_takes_images:
            self._draft_images += self._cut_images(request, row.start + 1, row.end + 1)
        self.requests.append(request)
        self.rows.append(row)
        self.num_tokens += len(row.token_ids)

    def orders(self, batch_id: int) -> list[Order]:
        batch = Batch(batch_id, self.rows, self._images, self._draft_images)
        if not batch.has_images:
            return [batch]
        return [Fetch(batch_id, batch.images, batch.draft_images), batch]

    def _cut_images(self, request: Request, start: int, end: int) -> list[ImageSlice]:
        slices = (image.cut(start, end, self.num_tokens) for image in request.pinned)
        return [image_slice for image_slice in slices if image_slice.indices]
