"""The parts of a chat message that hold a file, such as a PDF, or a clip."""

from typing import Literal

from pydantic import BaseModel, field_validator

from eyrie.deploy.api.protocol.image_parts import ImageOptions, ImageUrl
from eyrie.deploy.media.urls import is_http_url
from eyrie.models.media.kinds import PDF_SUFFIX

_OF_SAMPLING = "fps", "num_frames", "nframes", "total_pixels"


class File(ImageOptions):
    file_data: str  # a data URL, base64 alone, or an http(s) URL
    filename: str = ""
    media_type: str = ""

    @property
    def may_be_text(self) -> bool:
        """An error page that came in place of a PDF is text too, but must be refused."""
        is_called_pdf = "pdf" in self.media_type or self.filename.lower().endswith(PDF_SUFFIX)
        return not (is_called_pdf or is_http_url(self.file_data))


class FilePart(BaseModel):
    type: Literal["file"]
    file: File


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: ImageUrl

    @field_validator("video_url", mode="before")
    @classmethod
    def _refuse_sampling(cls, fields: object) -> object:
        for name in _OF_SAMPLING:
            if isinstance(fields, dict) and fields.get(name) is not None:
                raise ValueError(
                    f"a video's {name!r} is not supported; choose its frames with media_io_kwargs"
                )
        return fields
