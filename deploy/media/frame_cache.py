"""Decodes videos in child processes, and caches their frames for the next question."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from eyrie.deploy.chat.conversation import VideoFile
from eyrie.deploy.media.decoders import DecoderLimits, DecoderPool
from eyrie.deploy.media.fetch import Reserve
from eyrie.deploy.media.file_cache import FileCache
from eyrie.deploy.media.video_fit import Fitted
from eyrie.models.media.clip import Clip

LIMITS = DecoderLimits(memory_bytes=2 << 30, cpu_seconds=60, wall_seconds=180)
_VIDEO_READER = "eyrie.models.media.video:VideoReader"
_FRAME_LIST_READER = "eyrie.models.media.frame_list:FrameListReader"


class FrameGroup(NamedTuple):
    """Frames that the encoder takes together."""

    data: bytes  # from `pack_frames`
    file_hash: bytes
    num_frames: int


class FrameCache:
    def __init__(self, decoders: DecoderPool, group_size: int, capacity_bytes: int) -> None:
        self._decoders, self._group_size = decoders, group_size
        self._clips = FileCache[Clip](1 << 20)
        self._samples = FileCache[list[FrameGroup]](capacity_bytes)

    async def sample(
        self, video: VideoFile, cache_salt: str, fit: Callable[[Clip], Fitted], reserve: Reserve
    ) -> tuple[Fitted, list[FrameGroup]]:
        """The frames that `fit` chooses. `reserve` counts those that are new."""
        key = video.file_hash, video.is_frame_list, cache_salt
        async with self._clips.lock(key):
            if clip := self._clips.get(key):
                fitted = await asyncio.to_thread(fit, clip)
                if groups := self._samples.get((key, fitted.indices)):
                    return fitted, groups
            clip, fitted, groups = await self._decode(video, fit)
            num_bytes = sum(len(group.data) for group in groups)
            self._clips.put(key, clip)
            self._samples.put((key, fitted.indices), groups, num_bytes)
            reserve(num_bytes)
            return fitted, groups

    async def _decode(
        self, video: VideoFile, fit: Callable[[Clip], Fitted]
    ) -> tuple[Clip, Fitted, list[FrameGroup]]:
        reader = _FRAME_LIST_READER if video.is_frame_list else _VIDEO_READER
        async with self._decoders.open(reader, video.data, LIMITS) as decoder:
            clip = await decoder.call(Clip, "probe")
            fitted = await asyncio.to_thread(fit, clip)
            size = fitted.clip.width, fitted.clip.height
            files = await decoder.call(list[bytes], "read", fitted.indices, *size, self._group_size)
        return clip, fitted, await asyncio.to_thread(self._hash, files, len(fitted.indices))

    def _hash(self, files: list[bytes], num_frames: int) -> list[FrameGroup]:
        size = self._group_size
        return [
            FrameGroup(data, hashlib.sha256(data).digest(), min(size, num_frames - at * size))
            for at, data in enumerate(files)
        ]
