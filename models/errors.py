"""Failures that the person who supplied a file can mend."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, unsupported, or does not fit another."""


class ImageError(ValueError):
    """A file is not a picture that the model can take."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error. A heading that ends in a colon takes its next line."""
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [""]
    return " ".join([first, *rest[: first.endswith(":")]]) or type(error).__name__
