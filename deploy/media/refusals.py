"""The errors for a part of a message whose image, file or video cannot be used."""

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.conversation import ImageSource


def refuse_image(
    number: int, source: ImageSource, cause: object, code: str = "image_parse_error"
) -> RequestError:
    """Images and files are numbered together, and each is called what its part calls it."""
    message = f"{source.kind} {number} cannot be used: {cause}"
    return RequestError(message, param=source.param, code=code)


def refuse_video(
    number: int, source: ImageSource, cause: object, code: str = "video_parse_error"
) -> RequestError:
    return RequestError(f"video {number} cannot be used: {cause}", param=source.param, code=code)


def refuse_url(number: int, source: ImageSource, cause: object) -> RequestError:
    if source.kind == "video":
        return refuse_video(number, source, cause, "invalid_video_url")
    return refuse_image(number, source, cause, "invalid_image_url")
