"""The base images on disk, and the manifest that lists them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from PIL import Image

MANIFEST = "manifest.jsonl"
IMAGES = "pictures"
MAX_SIDE = 640
DRAWN = "drawn here"  # the source of those that no package holds


@dataclass(frozen=True)
class Label:
    kind: str
    source: str
    is_held_out: bool = False
    has_text: bool = False


@dataclass(frozen=True)
class LabelledImage:
    image: Image.Image
    label: Label


def save(folder: Path, images: Sequence[LabelledImage]) -> None:
    """The manifest is written last, so that it vouches for the images."""
    (folder / IMAGES).mkdir(parents=True, exist_ok=True)
    lines = []
    for number, labelled in enumerate(images):
        url = f"{IMAGES}/{number:04}.webp"
        image = labelled.image.copy()
        if labelled.label.source != DRAWN:  # whose small type would not survive
            image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.LANCZOS)
        image.save(folder / url, quality=82)
        lines.append(json.dumps({"url": url, **asdict(labelled.label)}) + "\n")
    (folder / MANIFEST).write_text("".join(lines))


def load(folder: Path) -> dict[str, Label]:
    """Each image's label, by its path from the folder."""
    labels = {}
    for line in (folder / MANIFEST).read_text().splitlines():
        fields = json.loads(line)
        url = fields.pop("url")
        if not (folder / url).is_file():
            raise SystemExit(f"{folder / url} is missing: delete {MANIFEST} to collect it again")
        labels[url] = Label(**fields)
    return labels
