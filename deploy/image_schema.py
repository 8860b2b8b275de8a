"""The part of a chat message that holds an image."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from eyrie.deploy.lenient import Lenient


class ImageUrl(Lenient):
    url: str
    detail: str = "auto"  # only "low" has an effect


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Annotated[
        ImageUrl,
        BeforeValidator(
            lambda value: {"url": value} if isinstance(value, str) else value,
            json_schema_input_type=ImageUrl | str,
        ),
    ]
