"""Replaces each video in a conversation with its frames, and the texts that go between them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tokenizers import Tokenizer

from eyrie.cluster.engine_messages import PromptImage
from eyrie.cluster.settings import Settings
from eyrie.deploy.chat.conversation import (
    ContentPart,
    Conversation,
    ImageFile,
    Message,
    VideoFile,
    VideoFrames,
)
from eyrie.deploy.media.decoders import DecoderPool
from eyrie.deploy.media.fetch import Reserve
from eyrie.deploy.media.frame_cache import FrameCache, FrameGroup
from eyrie.deploy.media.processor import ImageProcessor
from eyrie.deploy.media.refusals import refuse_video
from eyrie.deploy.media.request_settings import with_part_options
from eyrie.deploy.media.video_fit import Fitted, Sampling, VideoFitter
from eyrie.models.errors import ImageError, first_line
from eyrie.models.media.clip import Clip
from eyrie.models.multimodal import ImageSettings

_TOKENS_PER_IMAGE = 256  # videos leave this much room for each image, up to half of all


class VideoProcessor:
    def __init__(
        self,
        images: ImageProcessor,
        tokenizer: Tokenizer,
        decoders: DecoderPool,
        settings: Settings,
    ) -> None:
        self._model, self._embedding_bytes = images.model, images.embedding_bytes
        self._fitter = VideoFitter(self._model, tokenizer, images.max_embeddings)
        cache_bytes = settings.request_memory_bytes // 2
        self._frames = FrameCache(decoders, self._model.frames_per_group, cache_bytes)
        self._sampling = settings.media_io_kwargs.video

    async def expand(
        self,
        conversation: Conversation,
        settings: ImageSettings,
        max_tokens: int,
        cache_salt: str,
        reserve: Reserve,
    ) -> list[Message]:
        """The messages without any `VideoFile`. Their videos and images share `max_tokens`."""
        sampling = Sampling.resolve(self._sampling, conversation.video_sampling)
        parts = [part for message in conversation.messages for part in message.parts]
        videos = [part for part in parts if isinstance(part, VideoFile)]
        num_images = sum(part.num_pages for part in parts if isinstance(part, ImageFile))
        max_tokens -= min(max_tokens // 2, num_images * _TOKENS_PER_IMAGE)
        expanded: dict[int, list[ContentPart]] = {}
        for at, video in enumerate(videos):
            share = max_tokens // (len(videos) - at)
            fit = partial(self._fit, video, sampling, self._own_settings(video, settings), share)
            try:
                fitted, groups = await self._frames.sample(video, cache_salt, fit, reserve)
            except ImageError as error:
                raise refuse_video(video.number, video.source, error) from None
            max_tokens -= self._fitter.count_tokens(fitted.layout)
            expanded[id(video)] = list(filter(None, self._as_parts(fitted, groups, cache_salt)))
        return [
            replace(each, parts=[new for p in each.parts for new in expanded.get(id(p), [p])])
            for each in conversation.messages
        ]

    def _own_settings(self, video: VideoFile, settings: ImageSettings) -> ImageSettings:
        try:
            if "min_pixels" in video.source.pixel_limits:
                raise ValueError("min_pixels is only for images; leave it out")
            return with_part_options(self._model, settings, video.source)
        except ValueError as error:
            raise refuse_video(video.number, video.source, error, "invalid_value") from None

    def _fit(
        self,
        video: VideoFile,
        sampling: Sampling,
        settings: ImageSettings,
        max_tokens: int,
        clip: Clip,
    ) -> Fitted:
        if video.is_frame_list:  # its sender has sampled it, and `fps` says at what rate
            clip = replace(clip, fps=sampling.fps or clip.fps)
            sampling = sampling._replace(takes_max=True)
        try:
            return self._fitter.fit(clip, sampling, settings, max_tokens)
        except (ValueError, RuntimeError, ArithmeticError) as error:
            frames = f"frames of {clip.width}x{clip.height} pixels"
            raise ImageError(f"the model cannot take {frames}: {first_line(error)}") from None

    def _as_parts(
        self, fitted: Fitted, groups: list[FrameGroup], cache_salt: str
    ) -> Iterator[ContentPart]:
        layout, remaining = fitted.layout, iter(groups)
        for text in layout.texts[:-1]:
            images = [
                self._as_image(fitted, next(remaining), place, cache_salt)
                for place in range(layout.groups_per_marker)
            ]
            yield from (text, VideoFrames(layout.marker.token_ids, images))
        yield layout.texts[-1]

    def _as_image(
        self, fitted: Fitted, group: FrameGroup, place: int, cache_salt: str
    ) -> PromptImage:
        """The first of a marker's groups carries the grid of them all.

        The grid's times are in no token, so they get into the KV pages' keys through the digest.
        """
        layout, size = fitted.layout, fitted.layout.embeddings_per_group
        grid = None if place else layout.marker.grid
        rest = json.dumps([group.num_frames, layout.settings, cache_salt, grid], sort_keys=True)
        return PromptImage(
            hashlib.sha256(group.file_hash + rest.encode()).digest(),
            group.data,
            layout.marker.embedding_offsets[place * size : (place + 1) * size],
            size * self._embedding_bytes,
            grid,
            settings=layout.settings,
            is_scaled_down=fitted.is_scaled_down,
            num_frames=group.num_frames,
        )
