"""Chooses a video's frames and their size: those that are asked for, or as many as fit."""

from typing import NamedTuple, Self

from tokenizers import Tokenizer

from eyrie.cluster.errors import RequestError
from eyrie.cluster.setting_groups import DEFAULT_FRAMES, MAX_FRAMES, VideoSampling
from eyrie.deploy.media.processor import SHRINKING_STEP
from eyrie.models.media.clip import Clip
from eyrie.models.multimodal import ImageSettings, MultimodalModel, VideoLayout

_MIN_EMBEDDINGS = 128  # of a group; below this, frames are dropped and not made smaller
_TOKENS_PER_MARKER = 4  # more than any chat template writes around one


class Sampling(NamedTuple):
    max_frames: int
    fps: float | None  # None for the model's own rate
    takes_max: bool  # that many frames, whatever the rate

    @classmethod
    def resolve(cls, server: VideoSampling, request: VideoSampling) -> Self:
        """As in vLLM, a request's values replace both of the server's, and -1 is no limit."""
        limit = MAX_FRAMES if server.num_frames == -1 else server.num_frames or DEFAULT_FRAMES
        given = request if request.num_frames or request.fps else server
        count, fps = (None if value == -1 else value for value in (given.num_frames, given.fps))
        if count and count > limit:
            raise RequestError(
                f"num_frames is {count}, and --media-io-kwargs allows at most {limit}",
                param="media_io_kwargs",
            )
        return cls(int(count or limit), fps, takes_max=bool(count and not fps))


class Fitted(NamedTuple):
    clip: Clip  # at the size that its frames are decoded to
    indices: tuple[int, ...]
    layout: VideoLayout
    is_scaled_down: bool


class VideoFitter:
    def __init__(self, model: MultimodalModel, tokenizer: Tokenizer, max_embeddings: int) -> None:
        """`max_embeddings` is the limit for an image."""
        self._model, self._tokenizer = model, tokenizer
        # Two groups with no token between them are in the encoder cache together.
        self._max_embeddings = max(1, max_embeddings // 2)
        self._min_embeddings = max(1, min(_MIN_EMBEDDINGS, max_embeddings // 64))

    def fit(
        self, clip: Clip, sampling: Sampling, settings: ImageSettings, max_tokens: int
    ) -> Fitted:
        """Frames get smaller first, and then fewer. One small group may still pass `max_tokens`."""
        group_size, limit = self._model.frames_per_group, self._max_embeddings
        is_scaled_down = False
        while True:
            indices = self._sample(clip, sampling)
            scaled = clip.scaled_for(len(indices))
            layout = self._model.get_video_layout(scaled, indices, settings, limit)
            size = min(limit, layout.embeddings_per_group)
            count = min(sampling.max_frames, len(indices))
            is_least = size <= self._min_embeddings and count <= group_size
            if is_least or self.count_tokens(layout) <= max_tokens:
                return Fitted(scaled, tuple(indices), layout, is_scaled_down)
            if size > self._min_embeddings:
                limit = max(self._min_embeddings, int(size * SHRINKING_STEP))
            else:
                fewer = max(group_size, int(count * SHRINKING_STEP))
                sampling = sampling._replace(max_frames=fewer)
            is_scaled_down = True

    def count_tokens(self, layout: VideoLayout) -> int:
        """An estimate that errs on the high side."""
        texts = self._tokenizer.encode_batch_fast(layout.texts, add_special_tokens=False)
        per_marker = len(layout.marker.token_ids) + _TOKENS_PER_MARKER
        return sum(map(len, texts)) + per_marker * (len(texts) - 1)

    def _sample(self, clip: Clip, sampling: Sampling) -> list[int]:
        max_frames, fps, takes_max = sampling
        if clip.num_frames <= (max_frames if takes_max else 1):
            return list(range(clip.num_frames))
        every_frame = 2 * clip.fps  # with a margin, since processors round the count down
        fps = every_frame if takes_max else fps and min(fps, every_frame)
        return self._model.sample_frames(clip, fps, max_frames)
