"""The encoder: turns pictures into rows, stores them, and hands out slices of them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eyrie.actors import process
from eyrie.actors.plan import Blueprint
from eyrie.actors.worker import Send, Tensors
from eyrie.cluster.messages import Encode, Encoded, Evict, Fetch, ImageSlice, Message
from eyrie.cluster.topology import COORDINATOR, FIRST_STAGE
from eyrie.models.device import SideLane
from eyrie.models.errors import first_line
from eyrie.models.media.decode import blank_picture, decode_picture

logger = logging.getLogger(__name__)

Defer = Callable[[Callable[[], None]], object]
_LARGE_PICTURE = (4096, 4096)  # processors scale it down to the most that they allow
_LARGE_FILE_BYTES = 1 << 20  # decoding one leaves the allocator with hundreds of free megabytes
_SLACK_BYTES = 512 << 20  # for other shapes of picture, and for rows on their way out


class EncoderWorker:
    """Encoding takes seconds, so it is given to `defer`; cached rows keep flowing meanwhile."""

    def __init__(self, blueprint: Blueprint, send: Send, defer: Defer) -> None:
        model = blueprint.vision_model()
        assert model is not None
        model.load_encoder(blueprint.target_weights())
        _ = model.processor  # loaded now, so that the first request does not wait for it
        self._model, self._send, self._defer = model, send, defer
        self._placement = blueprint.placement
        self.cache: dict[bytes, Tensor] = {}  # bounded by the coordinator's `ImageLedger`
        self._lane = SideLane(self._placement)
        if blueprint.cards:  # so that the memory it takes is counted before the KV pool is sized
            large = blank_picture(*_LARGE_PICTURE)
            self._compute_rows(model.preprocess(large, model.usual_settings))
        if any(a.role == "encoder" for card in blueprint.cards if len(card) > 1 for a in card):
            self._placement.limit_growth(blueprint.limits.image_cache_bytes + _SLACK_BYTES)

    def handle(self, message: Message, tensors: Tensors) -> None:
        match message:
            case Encode():
                self._defer(partial(self._encode, message))
            case Evict():
                del self.cache[message.digest]
            case Fetch():
                wanted = {"images": message.images, "draft_images": message.draft_images}
                rows = {name: self._gather(slices) for name, slices in wanted.items() if slices}
                self._send(FIRST_STAGE, message, rows)

    def forget(self) -> None:
        self.cache.clear()

    def resize_kv(self, num_pages: int) -> None:
        """It has none."""

    def _encode(self, order: Encode) -> None:
        try:
            inputs = self._model.preprocess(decode_picture(order.data, order.page), order.settings)
            rows = self._compute_rows(inputs)
            expected = [order.num_rows, self._model.row_width]
            if list(rows.shape) != expected:
                raise ValueError(f"the encoder gave {list(rows.shape)} rows, not {expected}")
        except Exception as error:  # only the requests that wait for this image fail
            logger.exception("an image could not be encoded")
            self._send(COORDINATOR, Encoded(order.digest, first_line(error)), {})
        else:
            self.cache[order.digest] = rows
            self._send(COORDINATOR, Encoded(order.digest), {})
        if len(order.data) > _LARGE_FILE_BYTES:
            process.trim()

    @torch.inference_mode()
    def _compute_rows(self, inputs: Any) -> Tensor:
        with self._lane.use():
            inputs = inputs.to(device=self._placement.device, dtype=self._placement.dtype)
            return self._model.after_full_embeddings(self._model.encode(inputs))

    def _gather(self, slices: list[ImageSlice]) -> Tensor:
        return torch.cat(
            [self.cache[cut.digest].narrow(0, cut.first_row, len(cut.indices)) for cut in slices]
        )
