"""Errors in a checkpoint or an image, which whoever supplied the file can fix."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, unsupported, or does not fit another."""


class AdapterError(CheckpointError):
    """The fault is an adapter's, and not that of the model that it was being applied to."""


class ImageError(ValueError):
    """A file is not an image that the model can take."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error. A first line that ends in a colon gets the next too."""
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [""]
    return " ".join([first, *rest[: first.endswith(":")]]) or type(error).__name__
