"""Failures that the person who supplied a file can mend."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, unsupported, or does not fit another."""


class ImageError(ValueError):
    """A file is not a picture that the model can take."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
