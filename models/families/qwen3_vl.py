"""Qwen3-VL: Qwen2.5-VL with "deepstack" embeddings, which are added after its first layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.families import qwen3
from eyrie.models.families.qwen2_5_vl import QwenVL
from eyrie.models.media.clip import Clip
from eyrie.models.multimodal import ImageSettings, VideoLayout
from eyrie.models.rope import Axis
from eyrie.models.spec import DecoderSpec, TensorNames


def describe(config: Any) -> DecoderSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", (24, 20, 20))
    spec = with_interleaved_mrope(qwen3.dense_decoder(config.text_config), sections)
    names = TensorNames("model.language_model", is_tied=config.tie_word_embeddings)
    return replace(spec, names=names)


def describe_moe(config: Any) -> DecoderSpec:
    return qwen3.with_experts(describe(config), config.text_config, norm_topk_prob=True)


def with_interleaved_mrope(spec: DecoderSpec, sections: Sequence[int]) -> DecoderSpec:
    """The frequencies cycle through time, height and width. Time takes those that are left over."""
    if len(sections) != 3:
        raise CheckpointError(f"mrope_section {list(sections)} does not have three parts")
    cycle = (Axis.TIME, Axis.HEIGHT, Axis.WIDTH)
    axes = (
        cycle[n % 3] if n // 3 < sections[n % 3] else Axis.TIME
        for n in range(spec.caches[0].heads.head_dim // 2)
    )
    return spec.with_rope(axes=tuple(axes))


class TimestampedQwenVL(QwenVL):
    """Each pair of a video's frames is a grid of its own, after its time in words."""

    def get_video_layout(
        self, clip: Clip, indices: Sequence[int], settings: ImageSettings, max_embeddings: int
    ) -> VideoLayout:
        inputs, group = self.measure_video(clip, indices, settings, max_embeddings)
        processor = self.processor
        pads = processor.video_token * group.embeddings_per_group
        one_group = processor.vision_start_token + pads + processor.vision_end_token
        return replace(group, texts=processor.replace_video_token(inputs, 0).split(one_group))

    def video_size(self, max_pixels: int, num_frames: int) -> dict[str, int]:
        """This processor's `longest_edge` is for all the frames together."""
        total = min(self.processor.video_processor.size["longest_edge"], max_pixels * num_frames)
        return super().video_size(max_pixels, num_frames) | {"longest_edge": total}


class Qwen3VL(TimestampedQwenVL):
    @property
    def embedding_size(self) -> int:
        return self.spec.hidden_size * (1 + len(self.config.vision_config.deepstack_visual_indexes))

    def encode(self, inputs: Any) -> Tensor:
        features = self.network.model.visual(inputs.pixel_values, inputs.image_grid_thw)
        return torch.cat([features.pooler_output, *features.deepstack_features], -1)

    def after_active_embeddings(self, embeddings: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        embeddings, *extras = embeddings.split(self.spec.hidden_size, -1)
        return embeddings, dict(enumerate(extras))
