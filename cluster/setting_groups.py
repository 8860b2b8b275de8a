"""The settings whose value is a JSON object with keys of its own."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from eyrie.cluster.setting_values import DraftLength, Name, Size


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
    # vLLM's users write these to turn video and audio off.
    video: NonNegativeInt = 0
    audio: NonNegativeInt = Field(0, exclude=True)  # accepted, but no part of a dump

    @field_validator("video", "audio")
    @classmethod
    def _check_is_off(cls, count: int) -> int:
        if count:
            raise ValueError(f"it is {count}, but Eyrie takes only text and images; give 0")
        return count


class GenerationDefaults(StrictModel):
    """Sampling values for requests that leave them out, under generation_config.json's names."""

    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    max_new_tokens: PositiveInt | None = None
