"""Qwen2.5-VL: an image is one grid of embeddings, and positions have three axes (M-RoPE)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Resampling
from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.families import qwen2
from eyrie.models.media.clip import Clip, Frames
from eyrie.models.multimodal import (
    DEFAULT_FPS,
    PAGE_PIXELS,
    ImageLayout,
    ImageSettings,
    MultimodalModel,
    VideoLayout,
    longer_side,
    video_metadata,
)
from eyrie.models.rope import Axis
from eyrie.models.spec import DecoderSpec, TensorNames

_RENAMES = (
    (r"^model\.(?!language_model\.|visual\.)", "model.language_model."),
    (r"^visual\.", "model.visual."),
)
_SIZE_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # all four are areas
_VIDEO_OPTIONS = {
    "cap_pixels_per_frame": True,  # as in Qwen's own code
    "do_convert_rgb": False,
    "do_sample_frames": False,
    "input_data_format": "channels_first",
}


def describe(config: Any) -> DecoderSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
    spec = with_sectioned_mrope(qwen2.describe(config.text_config), sections)
    is_tied = config.tie_word_embeddings
    return replace(spec, names=TensorNames("model.language_model", "lm_head", is_tied, _RENAMES))


def with_sectioned_mrope(spec: DecoderSpec, sections: Sequence[int]) -> DecoderSpec:
    """The first frequencies follow the time axis, the next the height and the last the width."""
    num_frequencies = spec.caches[0].heads.head_dim // 2
    if len(sections) != 3 or sum(sections) != num_frequencies:
        raise CheckpointError(
            f"mrope_section {list(sections)} is not three parts of {num_frequencies} frequencies"
        )
    time, height, width = sections
    return spec.with_rope(
        axes=(Axis.TIME,) * time + (Axis.HEIGHT,) * height + (Axis.WIDTH,) * width
    )


class QwenVL(MultimodalModel):
    encoder_modules = ("model.visual",)

    @property
    def default_settings(self) -> ImageSettings:
        """Qwen's model cards and vLLM use names that transformers is retiring."""
        settings = super().default_settings
        areas = {new: area for old, new in _SIZE_NAMES.items() if (area := settings.pop(old, None))}
        if areas:
            settings["size"] = dict(settings.get("size") or self.processor.image_processor.size)
            settings["size"] |= areas
        return settings

    def page_side(self, aspect_ratio: float) -> int:
        size = self.size_in(self.default_settings)
        area = min(max(PAGE_PIXELS, size["shortest_edge"]), size["longest_edge"])
        return longer_side(area, aspect_ratio)

    @property
    def _cell_side(self) -> int:
        """In pixels, of the square that one embedding covers."""
        tower = self.config.vision_config
        return int(tower.patch_size * tower.spatial_merge_size)

    def limit_embeddings(
        self, settings: ImageSettings, max_embeddings: int, aspect_ratio: float
    ) -> ImageSettings:
        return self.limit_size(settings, max_embeddings * self._cell_side**2)

    def limit_pixels(self, settings: ImageSettings, **areas: int) -> ImageSettings:
        """A request cannot raise the server's own maximum, which bounds the encoder's memory."""
        if "max_pixels" in areas:
            settings = self.limit_size(settings, areas["max_pixels"])
        size = self.size_in(settings)
        least, limit = areas.get("min_pixels", size["shortest_edge"]), size["longest_edge"]
        if least > limit:
            raise ValueError(f"min_pixels is {least}, but it may have at most {limit} pixels")
        return settings | {"size": size | {"shortest_edge": least}}

    def get_layout(self, inputs: Any) -> ImageLayout:
        grid = self._find_grid(inputs.pixel_values, inputs.image_grid_thw)
        return replace(super().get_layout(inputs), grid=grid)

    def _find_grid(self, patches: Tensor, grid_thw: Tensor) -> tuple[int, int]:
        tower = self.config.vision_config
        if patches.shape[1] != 3 * tower.temporal_patch_size * tower.patch_size**2:
            raise ValueError(f"patch_size must be {tower.patch_size}, as the encoder's is")
        _, height, width = (grid_thw[0] // tower.spatial_merge_size).tolist()
        return height, width

    @property
    def frames_per_group(self) -> int:
        """The tower attends only within a pair of frames, so each pair is encoded by itself."""
        return int(self.config.vision_config.temporal_patch_size)

    def sample_frames(self, clip: Clip, fps: float | None, max_frames: int) -> list[int]:
        videos, metadata = self.processor.video_processor, video_metadata(clip)
        indices = videos.sample_frames(metadata, fps=fps or videos.fps or DEFAULT_FPS)
        if len(indices) > max_frames:
            count = max(1, max_frames // self.frames_per_group) * self.frames_per_group
            indices = videos.sample_frames(metadata, num_frames=count)[:count]
        # Rounding can give Qwen2.5-VL's processor one index past the end.
        return [index for index in indices.tolist() if index < clip.num_frames]

    def get_video_layout(
        self, clip: Clip, indices: Sequence[int], settings: ImageSettings, max_embeddings: int
    ) -> VideoLayout:
        """One marker stands for all the groups, and M-RoPE gives each its time."""
        inputs, group = self.measure_video(clip, indices, settings, max_embeddings)
        num_groups, (metadata,) = int(inputs.video_grid_thw[0, 0]), inputs.video_metadata
        seconds = torch.tensor(self.frames_per_group / metadata.sampled_fps)  # rounded as theirs
        times = torch.arange(num_groups) * (self.config.vision_config.tokens_per_second * seconds)
        token_ids = group.marker.token_ids * num_groups
        grid = (*(group.marker.grid or ()), *times.long().tolist())
        marker = ImageLayout(token_ids, tuple(range(len(token_ids))), grid)
        return replace(group, marker=marker, groups_per_marker=num_groups)

    def measure_video(
        self, clip: Clip, indices: Sequence[int], settings: ImageSettings, max_embeddings: int
    ) -> tuple[Any, VideoLayout]:
        """The video processor's result on the meta device, and the layout of one group alone.

        A frame gets no more pixels than an image, whose limit bounds the encoder's memory.
        """
        max_pixels = min(
            max_embeddings * self._cell_side**2, self.size_in(settings)["longest_edge"]
        )
        shape = max(len(indices), self.frames_per_group), 3, clip.height, clip.width
        inputs = self.processor.video_processor(
            torch.empty(shape, dtype=torch.uint8, device="meta"),
            video_metadata=[video_metadata(clip, indices)],
            size=self.video_size(max_pixels, shape[0]),
            resample=Resampling.NEAREST,
            return_metadata=True,
            **_VIDEO_OPTIONS,
        )
        grid = height, width = self._find_grid(inputs.pixel_values_videos, inputs.video_grid_thw)
        token_ids = (self.config.video_token_id,) * (height * width)
        marker = ImageLayout(token_ids, tuple(range(len(token_ids))), grid)
        size = {"height": height * self._cell_side, "width": width * self._cell_side}
        return inputs, VideoLayout(["", ""], marker, size)

    def video_size(self, max_pixels: int, num_frames: int) -> dict[str, int]:
        """The video processor's `size`, under which a frame has at most `max_pixels`."""
        own = dict(self.processor.video_processor.size)
        return {name: min(area, max_pixels) for name, area in own.items()}

    def preprocess_frames(self, frames: Frames, settings: ImageSettings) -> Any:
        """A group's size depends on the whole video, so the processor is not left to choose it."""
        from transformers import BaseVideoProcessor, BatchFeature
        from transformers.image_utils import SizeDict

        videos, pixels = self.processor.video_processor, torch.from_numpy(frames).contiguous()
        pixels = BaseVideoProcessor.resize(videos, pixels, SizeDict(**settings), videos.resample)
        inputs = videos(pixels, do_resize=False, **_VIDEO_OPTIONS)
        return BatchFeature(
            {"pixel_values": inputs.pixel_values_videos, "image_grid_thw": inputs.video_grid_thw}
        )

    def encode(self, inputs: Any) -> Tensor:
        features = self.network.model.visual(inputs.pixel_values, inputs.image_grid_thw)
        embeddings: Tensor = features.pooler_output
        return embeddings
