"""Reads the sampled frames of a video. A file can crash FFmpeg, so this runs in a child process."""

import io
import math
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import av
import numpy as np
from av.codec.context import ThreadType
from av.stream import Disposition
from PIL import Image

from eyrie.models.errors import ImageError
from eyrie.models.media.clip import Clip, ClipReader, check_frame_size
from eyrie.models.media.cut_short import is_cut_short
from eyrie.models.media.decode import Pixels, pixels_of
from eyrie.models.media.formats import FORMATS
from eyrie.models.media.kinds import is_video
from eyrie.models.media.webm_alpha import find_decoder, is_keyframe

MAX_SECONDS = 2 * 3600
MAX_STORED_FRAMES = 500_000
MAX_DECODED_PIXELS = 30_000_000_000  # 3,600 frames of 4K

_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "prores", "mjpeg", "gif")
_OPTIONS = {"protocol_whitelist": "none", "codec_whitelist": ",".join(_DECODERS)}
_RESAMPLED_FPS = 30.0  # of a clip whose own rate varies
_MAX_THREADS = 4
_MAX_STRETCH = 4  # of a pixel; a header that states more is taken to be damaged


class _Packet(NamedTuple):
    pts: int  # when its frame is shown, in the stream's time base
    duration: int
    is_keyframe: bool
    is_shown: bool  # a trimmed clip keeps earlier frames, from which its first are predicted


class VideoReader(ClipReader):
    """Goes by the packets, since a recorder's header may have no index, frame count or duration."""

    def __init__(self, data: bytes) -> None:
        if is_cut_short(data, _find_demuxer(data)):
            raise ImageError("it is damaged: the file is cut short")
        self._data = data
        with _demuxing(data) as (stream, packets):
            check_frame_size(stream.width, stream.height)
            self._packets = _list_packets(packets)
            self._time_base = float(stream.time_base or 0)
            self._stated_rates = [float(r) for r in (stream.average_rate, stream.guessed_rate) if r]
            aspect = stream.sample_aspect_ratio or 1
            self._pixel_aspect = aspect if 1 / _MAX_STRETCH <= aspect <= _MAX_STRETCH else 1
        self._times = sorted(packet.pts for packet in self._packets if packet.is_shown)
        if not self._times:
            raise ImageError("it is damaged, or has no frames")
        self._num_frames, self._fps = self._find_timeline()
        if (seconds := self._num_frames / self._fps) > MAX_SECONDS:
            raise ImageError(f"it lasts {seconds:,.0f} s, and the limit is {MAX_SECONDS:,}; cut it")
        first = next(self._decode([range(len(self._packets))], set(self._times[:1])), None)
        if first is None:
            raise ImageError("it is damaged: none of its frames can be decoded")
        self._width, self._height = first.width, first.height
        self._orientation = _Orientation.of(first)

    def probe(self) -> Clip:
        width, height = max(1, round(self._width * self._pixel_aspect)), self._height
        if self._orientation.is_sideways:
            width, height = height, width
        return Clip(width, height, self._num_frames, self._fps)

    def frames(self, indices: Sequence[int], width: int, height: int) -> Iterator[Pixels]:
        wanted = list(map(self._shown_at, indices))
        runs = self._find_runs(wanted)
        if (count := sum(map(len, runs))) * self._width * self._height > MAX_DECODED_PIXELS:
            raise ImageError(
                f"sampling it means decoding {count:,} frames of {self._width}x{self._height}, and "
                f"the limit is {MAX_DECODED_PIXELS:,} pixels; cut it, or scale it down"
            )
        stored_size = (height, width) if self._orientation.is_sideways else (width, height)
        # A packet may yield no frame, as VP8's hidden references do. The one before it then stays.
        decoded = self._decode(runs, set(wanted))
        shown = upcoming = next(decoded, None)
        for pts in wanted:
            while upcoming is not None and (upcoming.pts or 0) <= pts:
                shown, upcoming = upcoming, next(decoded, None)
            if shown is None:
                raise ImageError("it is damaged: its frames cannot be decoded")
            yield self._orientation.apply(_to_srgb(shown, *stored_size))

    def _find_timeline(self) -> tuple[int, float]:
        """The number of frames and their rate, which are the file's own if that is constant."""
        seconds = (np.array(self._times) - self._times[0]) * self._time_base
        for fps in self._stated_rates:
            if np.abs(seconds * fps - np.arange(len(seconds))).max() < 0.5:
                return len(seconds), fps
        last = max(packet for packet in self._packets if packet.is_shown)
        num_slots = round((seconds[-1] + last.duration * self._time_base) * _RESAMPLED_FPS)
        return max(num_slots, math.ceil(seconds[-1] * _RESAMPLED_FPS + 0.5)), _RESAMPLED_FPS

    def _shown_at(self, index: int) -> int:
        """The frame on the screen in the middle of this one's time, since times are rounded."""
        middle = self._times[0] + (index + 0.5) / self._fps / self._time_base
        return self._times[bisect_right(self._times, middle) - 1]

    def _find_runs(self, wanted: Sequence[int]) -> list[range]:
        """The packets to decode: those from a keyframe up to each wanted frame."""
        place_of = {packet.pts: at for at, packet in enumerate(self._packets)}
        keyframes = [0, *(at for at, packet in enumerate(self._packets) if packet.is_keyframe)]
        runs: list[range] = []
        for pts in wanted:
            stop = place_of[pts] + 1
            key = bisect_right(keyframes, stop - 1) - 1
            # A frame that is shown before its keyframe is predicted from the earlier one too.
            while key > 0 and self._packets[keyframes[key]].pts > pts:
                key -= 1
            start = keyframes[key]
            while runs and start < runs[-1].stop:
                joined = runs.pop()
                start, stop = min(start, joined.start), max(stop, joined.stop)
            runs.append(range(start, stop))
        return runs

    def _decode(self, runs: Sequence[range], wanted: set[int]) -> Iterator[av.VideoFrame]:
        """It reads past the packets between runs, since seeking needs an index."""
        with _demuxing(self._data) as (stream, packets):
            codec, position = find_decoder(stream), 0
            codec.thread_type = ThreadType.AUTO
            codec.thread_count = min(_MAX_THREADS, max(1, len(os.sched_getaffinity(0)) // 2))
            for run in runs:
                for packet in islice(packets, run.start - position, run.stop - position):
                    # In HEVC, a frame that is marked as no reference may be one for a higher layer.
                    can_skip = codec.name == "h264" and packet.pts not in wanted
                    codec.skip_frame = "NONREF" if can_skip else "DEFAULT"
                    yield from map(_checked, codec.decode(packet))
                yield from map(_checked, codec.decode(None))
                codec.flush_buffers()
                position = run.stop


class _Orientation(NamedTuple):
    is_sideways: bool = False
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "_Orientation":
        """The display matrix shows the pixel at (x, y) at (a x + c y, b x + d y)."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
        is_sideways = abs(b) > abs(a)
        down, across = (b, c) if is_sideways else (d, a)
        return cls(is_sideways, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def apply(self, pixels: Pixels) -> Pixels:
        turned = pixels.swapaxes(1, 2) if self.is_sideways else pixels
        return turned[:, :: self.down, :: self.across]


@contextmanager
def _demuxing(
    data: bytes,
) -> Iterator[tuple[av.VideoStream, Iterator["av.Packet[av.VideoStream]"]]]:
    """The first video stream, and its packets in the order of decoding."""
    file, demuxer = io.BytesIO(data), _find_demuxer(data)
    try:
        container = av.open(file, "r", demuxer, _OPTIONS, metadata_errors="replace")
    except (av.InvalidDataError, av.EOFError):
        raise ImageError(
            "it is damaged: its header or index cannot be read, as when a recording is not finished"
        ) from None
    with container:
        stream = _find_stream(container.streams.video)
        try:
            yield stream, (p for p in container.demux(stream) if p.size and p.pts is not None)
        except av.InvalidDataError:  # the H.264 decoder also raises it when out of memory
            raise ImageError(
                "a frame cannot be decoded: the file is damaged, or passes the memory limit"
            ) from None


def _find_stream(streams: Sequence[av.VideoStream]) -> av.VideoStream:
    stream = next((s for s in streams if not s.disposition & Disposition.attached_pic), None)
    if stream is None:
        raise ImageError("it has no video stream, and Eyrie takes no audio")
    name = stream.codec_context.name if stream.codec_context else "unknown"
    if name not in _DECODERS:
        raise ImageError(f"its codec is {name}; convert it to H.264, HEVC, VP9 or AV1")
    return stream


def _find_demuxer(data: bytes) -> str:
    """FFmpeg is never left to guess, as some of its formats list other files and addresses."""
    if data.startswith(b"GIF8"):
        return "gif"
    if is_video(data):
        if data.startswith(b"RIFF"):
            raise ImageError("it is an AVI file; convert it to MP4")
        return "matroska" if data.startswith(b"\x1a") else "mov"
    for known in FORMATS:
        if re.match(known.signature, data, re.DOTALL):
            raise ImageError(f"it is an image, in {known.name}; send it as an image_url")
    raise ImageError("it is not a video in a known format; send MP4, MOV, WebM, Matroska or GIF")


def _list_packets(packets: Iterator["av.Packet[av.VideoStream]"]) -> list[_Packet]:
    listed = []
    for packet in packets:
        if packet.is_corrupt:
            raise ImageError("it is damaged: the file is cut short")
        pts, duration = packet.pts or 0, packet.duration or 0
        listed.append(_Packet(pts, duration, is_keyframe(packet), not packet.is_discard))
        if len(listed) > MAX_STORED_FRAMES:
            raise ImageError(f"it has more than {MAX_STORED_FRAMES:,} frames; cut it")
    return listed


def _checked(frame: av.VideoFrame) -> av.VideoFrame:
    """A stream may change its size at any keyframe."""
    check_frame_size(frame.width, frame.height)
    return frame


def _to_srgb(frame: av.VideoFrame, width: int, height: int) -> Pixels:
    has_alpha = frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
    scaled = frame.reformat(
        width, height, "rgba" if has_alpha else "rgb24", interpolation="BICUBIC", threads=1
    )
    image = Image.fromarray(scaled.to_ndarray())
    image.info["nclx_profile"] = {
        "color_primaries": frame.color_primaries,
        "transfer_characteristics": frame.color_trc,
    }
    return pixels_of(image)
