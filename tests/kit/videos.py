"""Video files in the forms that phones and screen recorders save. It imports no torch."""

import base64
import io
from fractions import Fraction

import av
import numpy as np

_QUICK = {
    "libx264": {"preset": "veryfast"},
    # With frames as small as the tests', x265's cutree writes past the end of a buffer.
    "libx265": {
        "preset": "ultrafast",
        "x265-params": "log-level=none:pools=none:keyint=8:cutree=0",
    },
}


class _Pipe(io.RawIOBase):
    """A recorder that streams its file cannot go back to write an index or a duration."""

    def __init__(self, file):
        self.write = file.write

    def writable(self):
        return True


def counting(num_frames, width=48, height=32):
    """Frames whose left half is a grey that gives their number, beside a picture that moves."""
    scene = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    scene = scene.repeat(height // 4, 0).repeat(width // 6, 1)
    frames = np.stack([np.roll(scene, at, 1) for at in range(num_frames)])
    frames[:, :, : width // 2] = (10 + 6 * np.arange(num_frames))[:, None, None, None]
    return frames


def number_of(pixels):
    """`pixels` is [3, height, width], and a frame of `counting`."""
    return round((pixels[:, :, : pixels.shape[2] // 3].mean() - 10) / 6)


def write_video(
    frames,
    container="mp4",
    codec="libx264",
    *,
    fps=10,
    milliseconds=None,
    prepare=lambda stream: None,
    has_sound=False,
    is_streamed=False,
    pix_fmt="yuv420p",
    muxing=None,
    **options,
):
    """`frames` are RGB or RGBA. With `milliseconds`, each is shown from its own time."""
    file = io.BytesIO()
    with av.open(_Pipe(file) if is_streamed else file, "w", container, muxing or {}) as output:
        sound = output.add_stream("aac", 8000) if has_sound else None
        stream = output.add_stream(codec, fps, _QUICK.get(codec, {}) | options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pix_fmt
        time_base = Fraction(1, 1000) if milliseconds else 1 / Fraction(fps)
        stream.codec_context.time_base, stream.codec_context.thread_count = time_base, 1
        prepare(stream)
        for at, pixels in enumerate(frames):
            layout = "rgba" if pixels.shape[2] == 4 else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), layout)
            frame.pts, frame.time_base = milliseconds[at] if milliseconds else at, time_base
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((2, 40_000), np.float32), "fltp")
            silence.sample_rate, silence.pts = 8000, 0
            output.mux([*sound.encode(silence), *sound.encode()])
    return file.getvalue()


def decode_all(data):
    """Every frame, as [frames, height, width, 3], and the rate, by PyAV alone."""
    with av.open(io.BytesIO(data)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.stack(frames), float(container.streams.video[0].average_rate or 0)


def video_part(data, **options):
    url = data if isinstance(data, str) else f"data:video/mp4;base64,{_base64(data)}"
    return {"type": "video_url", "video_url": {"url": url, **options}}


def frame_list(files):
    return "data:video/jpeg;base64," + ",".join(map(_base64, files))


def _base64(data):
    return base64.b64encode(data).decode()
