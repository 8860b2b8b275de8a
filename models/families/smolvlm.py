"""SmolVLM2: Idefics3 that also takes video, as one tile for each frame after its timestamp."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from eyrie.models.families.idefics3 import Idefics3
from eyrie.models.media.clip import Clip, Frames
from eyrie.models.multimodal import ImageSettings, VideoLayout, video_metadata


class SmolVLM(Idefics3):
    def sample_frames(self, clip: Clip, fps: float | None, max_frames: int) -> list[int]:
        videos = self.processor.video_processor
        indices = videos.sample_frames(video_metadata(clip), max_frames, fps or videos.fps or 1)
        return list(map(int, indices))

    def get_video_layout(
        self, clip: Clip, indices: Sequence[int], settings: ImageSettings, max_embeddings: int
    ) -> VideoLayout:
        processor, side = self.processor, self.config.vision_config.image_size
        if processor.video_processor.max_image_size["longest_edge"] != side:
            raise ValueError(f"the video processor's max_image_size must be {side}, a tile's size")
        text = processor.replace_video_token({"video_metadata": [video_metadata(clip, indices)]}, 0)
        one_tile = processor.replace_image_token({"rows": [[0]], "cols": [[0]]}, 0)
        as_images = super().get_video_layout(clip, indices, settings, max_embeddings)
        return replace(as_images, texts=text.split(one_tile), settings={})

    def preprocess_frames(self, frames: Frames, settings: ImageSettings) -> Any:
        return self.processor.video_processor(
            frames, do_sample_frames=False, input_data_format="channels_first", return_tensors="pt"
        )
