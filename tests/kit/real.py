"""The published models that tests run, SmolVLM-256M with one tile an image, and real photos."""

from functools import cache

from eyrie.cluster.settings import DEFAULT_MODEL, ONE_TILE
from tests.kit.oracle import Oracle
from tests.kit.server import PHOTOS

CAT, ROCKET = ((PHOTOS / f"{name}.jpg").read_bytes() for name in ("cat", "rocket"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    ("Explain in a few sentences, for a child of 10, how a rainbow forms.",),
    (CAT, "Describe this image in detail."),
    ("Here is one picture:", ROCKET, "and another:", CAT, "Describe both of them in detail."),
]


@cache
def real_oracle():
    return Oracle(DEFAULT_MODEL, **ONE_TILE)
