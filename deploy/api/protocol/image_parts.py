"""The part of a chat message that holds an image, and a request's settings for all its images."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from eyrie.cluster.setting_groups import VideoSampling
from eyrie.deploy.api.protocol.lenient import RequestModel

_NumPixels = Annotated[int, Field(ge=1, lt=2**31)]
_LongestEdge = Annotated[int, Field(ge=2, lt=2**31)]  # torch cannot enlarge one resized pixel
_PIXEL_LIMITS = "min_pixels", "max_pixels"
_UNSUPPORTED = "resized_height", "resized_width"


class ImageOptions(RequestModel):
    detail: str = "auto"  # only "low" has an effect
    min_pixels: _NumPixels | None = None
    max_pixels: _NumPixels | None = None

    @property
    def pixel_limits(self) -> dict[str, int]:
        return self.model_dump(include=set(_PIXEL_LIMITS), exclude_none=True)


class ImageUrl(ImageOptions):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Annotated[
        ImageUrl,
        BeforeValidator(
            lambda value: {"url": value} if isinstance(value, str) else value,
            json_schema_input_type=ImageUrl | str,
        ),
    ]

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, part: object) -> object:
        """Qwen's examples put the options on the part, and OpenAI's beside the URL."""
        if not (isinstance(part, dict) and isinstance(inner := part.get("image_url"), dict)):
            return part
        given = {k: v for fields in (part, inner) for k, v in fields.items() if v is not None}
        for name in given.keys() & _UNSUPPORTED:
            raise ValueError(f"an image's {name!r} is not supported; resize the image itself")
        return part | {"image_url": given}


class ImageSize(RequestModel, extra="forbid"):
    longest_edge: _LongestEdge | None = None
    shortest_edge: _NumPixels | None = None


class ProcessorKwargs(RequestModel, extra="forbid"):
    """Only settings whose cost is bounded by the server's own: others could exhaust its memory."""

    size: ImageSize | None = None
    min_pixels: _NumPixels | None = None
    max_pixels: _NumPixels | None = None
    longest_edge: _LongestEdge | None = None
    max_patches: int | None = Field(None, ge=1)
    max_soft_tokens: int | None = Field(None, ge=1)
    do_image_splitting: bool | None = None
    videos_kwargs: VideoSampling = Field(VideoSampling(), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _sort_by_medium(cls, given: object) -> object:
        """Of the settings for videos, only those that choose the frames have an effect."""
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if name != "do_sample_frames"}
        nested = fields.pop("videos_kwargs", None)
        nested = nested if isinstance(nested, dict) else {}
        fields["videos_kwargs"] = {
            name: fields.pop(name, nested.get(name)) for name in VideoSampling.model_fields
        }
        if isinstance(fields.get("images_kwargs"), dict):
            fields |= fields.pop("images_kwargs")
        return fields
