"""The published models that tests run, SmolVLM-256M with one tile an image, and real photos."""

from functools import cache

import numpy as np
from PIL import Image

from eyrie.cluster.settings import DEFAULT_MODEL, ONE_TILE
from tests.kit.oracle import Oracle
from tests.kit.server import PHOTOS
from tests.kit.videos import write_video

CAT, ROCKET = ((PHOTOS / f"{name}.jpg").read_bytes() for name in ("cat", "rocket"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    ("Explain in a few sentences, for a child of 10, how a rainbow forms.",),
    (CAT, "Describe this image in detail."),
    ("Here is one picture:", ROCKET, "and another:", CAT, "Describe both of them in detail."),
]


def slideshow(*names, seconds=1):
    """An MP4 file that pans across each of these photos."""
    photos = [np.asarray(Image.open(PHOTOS / f"{name}.jpg").resize((680, 360))) for name in names]
    return write_video([each[:, at : at + 640] for each in photos for at in range(10 * seconds)])


@cache
def real_oracle():
    return Oracle(DEFAULT_MODEL, **ONE_TILE)
