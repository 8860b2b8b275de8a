"""Crops and retouchings of an image, about which the target says different things."""

import random
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from base_images import DRAWN, Label
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

VARIANTS = "variants"
ASPECTS = [(4, 3), (4, 3), (3, 2), (16, 9), (1, 1), (3, 4), (2, 3)]
MIN_CROP_SIDE = 128  # pixels; a smaller crop is only a blur
# A variant is made for each range: the share of the largest crop's sides that it keeps.
PHOTO_ZOOMS = [(0.85, 1), (0.75, 0.95), (0.65, 0.8), (0.55, 0.7), (0.45, 0.6), (0.3, 0.5)]
OTHER_ZOOMS = [(0.65, 0.95)]


def write_variants(folder: Path, labels: dict[str, Label]) -> dict[str, Label]:
    """The variants' labels by path. Each image has its own seed, so any pool gives the same."""
    if (folder / VARIANTS).exists():
        shutil.rmtree(folder / VARIANTS)
    (folder / VARIANTS).mkdir()
    with ProcessPoolExecutor() as pool:
        written = pool.map(partial(_write, folder), labels, labels.values(), chunksize=16)
        pairs = zip(written, labels.values(), strict=True)
        return {url: label for urls, label in pairs for url in urls}


def _write(folder: Path, url: str, label: Label) -> list[str]:
    chance = random.Random(url)
    with Image.open(folder / url) as stored:
        base = stored.convert("RGB")
    urls = []
    for number, zooms in enumerate(PHOTO_ZOOMS if label.kind == "photo" else OTHER_ZOOMS):
        zoom = chance.uniform(*zooms)
        if label.source == DRAWN:  # seen from afar and askew, since a crop would cut its text
            image = ImageOps.expand(base, int(base.width * (1 - zoom) / 4), "gray")
            image = image.rotate(chance.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor="gray")
        else:
            # The busiest of a few, since a close-up is often of empty sky.
            image = max((_crop(base, zoom, chance) for _ in range(3)), key=Image.Image.entropy)
        urls.append(f"{VARIANTS}/{Path(url).stem}-{number}.jpg")
        _retouch(image, label, chance).save(folder / urls[-1], quality=chance.randint(70, 92))
    return urls


def _crop(image: Image.Image, zoom: float, chance: random.Random) -> Image.Image:
    across, down = chance.choice(ASPECTS)
    largest = min(image.width / across, image.height / down)
    scale = min(largest, max(largest * zoom, MIN_CROP_SIDE / min(across, down)))
    width, height = int(across * scale), int(down * scale)
    # Subjects tend to be near the middle.
    left = int((image.width - width) * chance.triangular())
    top = int((image.height - height) * chance.triangular())
    return image.crop((left, top, left + width, top + height))


def _retouch(image: Image.Image, label: Label, chance: random.Random) -> Image.Image:
    if not label.has_text and chance.random() < 0.5:
        image = ImageOps.mirror(image)
    if chance.random() < 0.06:
        radius = 1 if label.source == DRAWN else max(image.size) * chance.uniform(0.004, 0.012)
        image = image.filter(ImageFilter.GaussianBlur(radius))
    if chance.random() < 0.1:
        image = ImageEnhance.Brightness(image).enhance(chance.uniform(0.35, 0.7))
    if chance.random() < 0.13:
        image = image.convert("L")
        if chance.random() < 0.2:
            image = ImageOps.colorize(image, "black", "cornsilk", "peru")  # an old print
    return image
