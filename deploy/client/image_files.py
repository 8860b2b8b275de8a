"""Gets the file for an image that a Python caller gives as a PIL image, a path or bytes."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile
from pillow_heif import HeifImageFile

from eyrie.models.errors import ImageError
from eyrie.models.media.decode import count_pages, decode_image, pixels_of

FileLike = bytes | bytearray | str | os.PathLike[str]
ImageLike = Image.Image | FileLike


def file_of(source_image: ImageLike) -> bytes:
    """A PIL image is converted as the server converts a file, since PNG lacks some of its modes."""
    if isinstance(source_image, bytes | bytearray):
        return bytes(source_image)
    if not isinstance(source_image, Image.Image):
        return Path(source_image).read_bytes()
    if isinstance(source_image, ImageFile) and (original := _unchanged_file(source_image)):
        return original
    if isinstance(source_image, TiffImageFile):
        _load_without_mapping(source_image)
    file, planes = io.BytesIO(), [Image.fromarray(plane) for plane in pixels_of(source_image)]
    Image.merge("RGB", planes).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _unchanged_file(image: ImageFile) -> bytes | None:
    """The original file of a PIL image that has not been changed since it was opened.

    The server may find more in it: Pillow shows one page at a time, and cannot load every file.
    """
    is_first = image.info["primary"] if isinstance(image, HeifImageFile) else image.tell() == 0
    is_loaded = image._im is not None  # Pillow has no public way to ask
    is_draft = bool(image.decoderconfig) and not is_loaded
    source = image.fp or getattr(image, "_fp", None)  # the second outlives loading
    if not is_first or is_draft or not isinstance(source, io.IOBase) or source.closed:
        return None
    position = source.tell()
    source.seek(0)
    data: bytes = source.read()
    source.seek(position)
    try:
        num_pages = count_pages(data)
        if not is_loaded:
            return data
        is_unchanged = num_pages > 1 and np.array_equal(pixels_of(image), decode_image(data))
    except ImageError:  # a format that only Pillow reads
        return None
    return data if is_unchanged else None


def _load_without_mapping(image: TiffImageFile) -> None:
    """Pillow maps a file whose name it knows into memory, and scrambles one that is sideways."""
    filename, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = filename
