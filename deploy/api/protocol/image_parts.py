"""The part of a chat message that holds an image."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from eyrie.deploy.api.protocol.lenient import RequestModel

_Area = Annotated[int, Field(ge=1, lt=2**31)]
_AREAS = "min_pixels", "max_pixels"
_UNSUPPORTED = "resized_height", "resized_width"


class ImageUrl(RequestModel):
    url: str
    detail: str = "auto"  # only "low" has an effect
    min_pixels: _Area | None = None
    max_pixels: _Area | None = None

    @property
    def areas(self) -> dict[str, int]:
        return self.model_dump(include=set(_AREAS), exclude_none=True)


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
        """Qwen's examples put them on the part, and OpenAI's beside the URL."""
        if not (isinstance(part, dict) and isinstance(inner := part.get("image_url"), dict)):
            return part
        given = {k: v for fields in (part, inner) for k, v in fields.items() if v is not None}
        for name in given.keys() & _UNSUPPORTED:
            raise ValueError(f"an image's {name!r} is not supported; resize the image itself")
        return part | {"image_url": given}


class ImageFile(ImagePart):
    """An image part whose file has been decoded from its URL or fetched, and replaces the URL."""

    data: bytes = Field(repr=False)
    file_hash: bytes
    num_pages: int
    number: int  # among the request's images, from 1
    param: str  # where the request has it, as in messages.0.content.1
