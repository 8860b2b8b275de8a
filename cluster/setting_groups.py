"""The settings whose value is a JSON object with keys of its own."""

from typing import Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from eyrie.cluster.setting_values import DraftLength, Name, Size

DEFAULT_FRAMES, MAX_FRAMES = 32, 768  # that are sampled from a video
_MIN_FPS = 0.001


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class SpeculativeConfig(StrictModel):
    """vLLM's spelling of `drafter` and `num_speculative_tokens`."""

    model: Name | None = None
    num_speculative_tokens: DraftLength | None = None
    # "mtp" names the modules in the target's checkpoint. A drafter's own checkpoint gives its kind.
    method: Literal["eagle", "eagle3", "dflash", "mtp", "ngram"] | None = None
    draft_tensor_parallel_size: Literal[1] | None = None
    # Has no effect, since a drafter has its target's length.
    max_model_len: Size | None = None
    # These choose among vLLM's own kernels. They are accepted, but no part of a dump.
    attention_backend: str | None = Field(None, exclude=True)
    moe_backend: str | None = Field(None, exclude=True)
    enforce_eager: bool | None = Field(None, exclude=True)
    # Replaces the checkpoint's ids. Id k means the hidden states after k of the target's layers.
    eagle_aux_hidden_state_layer_ids: list[int] | None = Field(None, min_length=1)
    # Have no effect, since prompt lookup measures which lengths of match are worth copying from.
    prompt_lookup_min: PositiveInt | None = Field(None, exclude=True)
    prompt_lookup_max: PositiveInt | None = Field(None, exclude=True)

    @property
    def is_ngram(self) -> bool:
        """vLLM's name for prompt lookup without a drafter."""
        return self.method == "ngram"

    @field_validator("method", mode="before")
    @classmethod
    def _without_family(cls, method: object) -> object:
        """vLLM also has a name for each family's MTP, such as `qwen3_next_mtp`."""
        return "mtp" if isinstance(method, str) and method.endswith("_mtp") else method


class LoraModule(BaseModel, frozen=True):
    """vLLM's JSON may also have a `base_model_name`, which only labels the adapter there."""

    name: Name
    path: Name


class MultimodalLimits(StrictModel):
    image: NonNegativeInt = 64
    video: NonNegativeInt = 4
    # vLLM's users write this to turn audio off. It is accepted, but no part of a dump.
    audio: NonNegativeInt = Field(0, exclude=True)

    @field_validator("audio")
    @classmethod
    def _check_is_off(cls, count: int) -> int:
        if count:
            raise ValueError(f"it is {count}, but Eyrie takes no audio; give 0")
        return count


class VideoSampling(StrictModel):
    """Which of a video's frames the model gets. As in vLLM, -1 sets no limit."""

    num_frames: int | None = Field(None, le=MAX_FRAMES)
    fps: float | None = Field(None, le=1000, allow_inf_nan=False)

    @field_validator("num_frames", "fps")
    @classmethod
    def _check_minimum(cls, value: float | None, field: ValidationInfo) -> float | None:
        least = _MIN_FPS if field.field_name == "fps" else 1
        if value is not None and value != -1 and value < least:
            raise ValueError(f"it is {value}, but must be at least {least}, or -1")
        return value

    @field_validator("fps", mode="before")
    @classmethod
    def _read_list(cls, rates: object) -> object:
        """Qwen's clients send a list with the rate of each video, even if there is none."""
        if not isinstance(rates, list):
            return rates
        if any(rate != rates[0] for rate in rates):
            raise ValueError("a request's videos share one rate; sample them at the same")
        return rates[0] if rates else None


class MediaIoKwargs(StrictModel):
    video: VideoSampling = VideoSampling()


class GenerationDefaults(StrictModel):
    """Sampling values for requests that leave them out, under generation_config.json's names."""

    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    max_new_tokens: PositiveInt | None = None
