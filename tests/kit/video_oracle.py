"""transformers' answer about a video, which it gets whole and samples by itself."""

import io

from PIL import Image
from transformers.video_utils import VideoMetadata

from tests.kit.oracle import Oracle
from tests.kit.videos import decode_all


class Video(bytes):
    """A part of a prompt. Plain bytes are an image."""


class VideoOracle(Oracle):
    def __init__(self, name, marker=None, **video_settings):
        """`marker` is the text for a video, if the model's template writes none."""
        super().__init__(name)
        self._marker, self._video_settings = marker, video_settings

    def inputs(self, *parts):
        content, images, videos, metadata = [], [], [], []
        for part in parts:
            if isinstance(part, Video):
                frames, fps = decode_all(part)
                videos.append(frames)
                metadata.append(VideoMetadata(len(frames), fps, duration=len(frames) / fps))
                part = self._marker or {"type": "video"}
            elif isinstance(part, bytes):
                images.append(Image.open(io.BytesIO(part)))
                part = {"type": "image"}
            content.append({"type": "text", "text": part} if isinstance(part, str) else part)
        messages = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        settings = {"video_metadata": metadata, "do_sample_frames": True, **self._video_settings}
        return self.processor(
            images or None, text, videos, return_tensors="pt", videos_kwargs=settings
        )
