"""The vision encoder's worker. It turns images into embeddings, caches them and sends slices."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eyrie.actors import process
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.worker import Send, Tensors
from eyrie.cluster.messages import (
    EncodeImage,
    EvictImage,
    FetchEmbeddings,
    ImageEncoded,
    ImageSlice,
    Message,
)
from eyrie.cluster.topology import COORDINATOR, FIRST_STAGE
from eyrie.models.backends.interface import Backend
from eyrie.models.device import SideStream
from eyrie.models.errors import first_line
from eyrie.models.media.clip import unpack_frames
from eyrie.models.media.decode import blank_image, decode_image

logger = logging.getLogger(__name__)

Defer = Callable[[Callable[[], None]], object]
_LARGE_IMAGE = (4096, 4096)  # processors scale this down to the largest size that they allow
_LARGE_FILE_BYTES = 1 << 20  # decoding such a file leaves hundreds of freed megabytes in the heap
_SLACK_BYTES = 512 << 20  # for other aspect ratios, and for embeddings that are being sent


class EncoderWorker:
    """Encoding takes seconds, so it runs through `defer` while cached embeddings are still sent."""

    def __init__(self, plan: PipelinePlan, backend: Backend, send: Send, defer: Defer) -> None:
        model = plan.vision_model()
        assert model is not None
        model.load_encoder(plan.target.weights(backend))
        _ = model.processor  # loaded now, so that the first request does not wait for it
        self._model, self._send, self._defer = model, send, defer
        self._backend, self._device_config = backend, plan.device_config
        self.cache: dict[bytes, Tensor] = {}  # bounded by the coordinator's `EncoderCacheManager`
        self._side_stream = SideStream(self._device_config)
        if plan.gpus:  # encode once now, so that its memory is counted before the KV cache is sized
            limit = plan.max_image_embeddings(model)
            adapted = (each.image_settings for each in plan.target.adapters if each.image_settings)
            for each in model, *map(model.with_defaults, adapted):
                largest = each.limit_embeddings(each.default_settings, limit, aspect_ratio=1)
                self._compute_embeddings(model.preprocess(blank_image(*_LARGE_IMAGE), largest))
        if any(a.role == "encoder" for gpu in plan.gpus if len(gpu) > 1 for a in gpu):
            self._device_config.limit_growth(
                plan.scheduler_config.encoder_cache_bytes + _SLACK_BYTES
            )

    def handle(self, message: Message, tensors: Tensors) -> None:
        match message:
            case EncodeImage():
                self._defer(partial(self._encode, message))
            case EvictImage():
                del self.cache[message.digest]
            case FetchEmbeddings():
                wanted = {"images": message.images, "draft_images": message.draft_images}
                embeddings = {
                    name: self._gather(slices) for name, slices in wanted.items() if slices
                }
                self._send(FIRST_STAGE, message, embeddings)

    def forget(self) -> None:
        self.cache.clear()

    def resize_kv(self, num_pages: int, num_states: int = 1) -> None:
        """An encoder has no KV cache."""

    def _encode(self, command: EncodeImage) -> None:
        try:
            embeddings = self._compute_embeddings(self._preprocess(command), command.lora_id)
            expected = [command.num_embeddings, self._model.embedding_size]
            if list(embeddings.shape) != expected:
                raise ValueError(
                    f"the encoder gave {list(embeddings.shape)} embeddings, not {expected}"
                )
        except Exception as error:  # only the requests that wait for this image fail
            logger.exception("an image could not be encoded")
            self._send(COORDINATOR, ImageEncoded(command.digest, first_line(error)), {})
        else:
            self.cache[command.digest] = embeddings
            self._send(COORDINATOR, ImageEncoded(command.digest), {})
        if len(command.data) > _LARGE_FILE_BYTES:
            process.trim()

    def _preprocess(self, command: EncodeImage) -> Any:
        if command.num_frames:
            frames = unpack_frames(command.data, command.num_frames)
            return self._model.preprocess_frames(frames, command.settings)
        return self._model.preprocess(decode_image(command.data, command.page), command.settings)

    @torch.inference_mode()
    def _compute_embeddings(self, inputs: Any, lora_id: int = 0) -> Tensor:
        with self._side_stream.use():
            self._backend.select_adapters([(lora_id, 1)])  # and all the further rows
            inputs = inputs.to(device=self._device_config.device, dtype=self._device_config.dtype)
            return self._model.after_full_embeddings(self._model.encode(inputs))

    def _gather(self, slices: list[ImageSlice]) -> Tensor:
        return torch.cat(
            [
                self.cache[cut.digest].narrow(0, cut.first_embedding, len(cut.indices))
                for cut in slices
            ]
        )
