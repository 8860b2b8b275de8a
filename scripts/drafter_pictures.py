"""Assemble the pictures that the bundled drafter is trained on. Needs Debian's apt-get and dpkg.

    python scripts/drafter_pictures.py FOLDER

They are cut-outs and wallpapers from Debian's packages, cut-outs laid over wallpapers, and signs
and charts drawn here. None is a library's sample picture, since people benchmark on those.
"""

import argparse
import random
import subprocess
import tempfile
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

STAMPS = "tuxpaint-stamps-default"
WALLPAPERS = {  # package: its pictures
    "lomiri-wallpapers-16.04": "usr/share/backgrounds/*",
    "lomiri-wallpapers-20.04": "usr/share/backgrounds/*",
    "mate-backgrounds": "usr/share/backgrounds/mate/nature/*",
    "palapeli-data": "usr/share/palapeli/collection/*.jpg",
    "plasma-workspace-wallpapers": "usr/share/wallpapers/*/contents/screenshot.*",
    "ukui-wallpapers": "usr/share/backgrounds/*",
}
SIZE = (512, 384)
COLOURS = ["white", "lightgray", "beige", "lightblue", "gray", "black"]


def unpack(root: Path) -> None:
    subprocess.run(["apt-get", "download", "-qq", STAMPS, *WALLPAPERS], cwd=root, check=True)
    for archive in root.glob("*.deb"):
        subprocess.run(["dpkg", "-x", archive, root / archive.name.split("_")[0]], check=True)


def choose_stamps(root: Path, count: int, chance: random.Random) -> list[Path]:
    """The themes take turns, so that animals and symbols do not crowd out the rest."""
    folder = root / STAMPS / "usr/share/tuxpaint/stamps"
    themes = defaultdict(list)
    for path in sorted(folder.rglob("*.png")):
        if min(Image.open(path).size) >= 100 and "mirror" not in path.name:
            themes[path.relative_to(folder).parts[0]].append(path)
    piles = [chance.sample(paths, len(paths)) for paths in themes.values()]
    turns = (pile[turn] for turn in range(count) for pile in piles if turn < len(pile))
    return list(islice(turns, count))


def lay_over(backdrop: Image.Image, stamp: Path, chance: random.Random) -> Image.Image:
    side = chance.randint(240, SIZE[1])
    cutout = ImageOps.contain(Image.open(stamp).convert("RGBA"), (side, side))
    picture = backdrop.copy()
    corner = (chance.randint(0, SIZE[0] - cutout.width), chance.randint(0, SIZE[1] - cutout.height))
    picture.paste(cutout, corner, cutout)
    return picture


def draw(words: list[str], is_chart: bool, chance: random.Random) -> Image.Image:
    picture = Image.new("RGB", SIZE, chance.choice(COLOURS[:4]))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(chance.randint(18, 28))
    for line, word in enumerate(chance.sample(words, 5)):
        top, value = 30 + 68 * line, chance.randint(10, 99)
        if is_chart:
            pen.rectangle((190, top, 190 + 3 * value, top + 40), "steelblue")
        pen.text((20, top), f"{word.title()} {value}", "black", font)
    return picture


def assemble(root: Path, chance: random.Random) -> list[Image.Image]:
    paths = [p for name, glob in WALLPAPERS.items() for p in sorted((root / name).glob(glob))]
    scenes = [ImageOps.fit(Image.open(path).convert("RGB"), SIZE) for path in paths]
    stamps = choose_stamps(root, 260, chance)
    plain = [Image.new("RGB", SIZE, colour) for colour in COLOURS]
    backdrops = cycle([*chance.sample(scenes, len(scenes)), *plain * 15])
    pictures = scenes + [lay_over(next(backdrops), stamp, chance) for stamp in stamps]
    pictures = [picture.convert("L") if chance.random() < 0.1 else picture for picture in pictures]
    words = [stamp.stem.replace("_", " ") for stamp in stamps]
    pictures += [draw(words, number % 2 == 0, chance) for number in range(16)]
    return chance.sample(pictures, len(pictures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        unpack(Path(scratch))
        pictures = assemble(Path(scratch), random.Random(0))
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number:04}.jpg", quality=92)
    print(f"{len(pictures)} pictures are in {folder}")


if __name__ == "__main__":
    main()
