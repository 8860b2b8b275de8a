"""Photographs, drawings and cut-outs from Debian 12's packages. Needs apt-get and dpkg.

None is a library's sample image, since people benchmark on those. Each package's `copyright`
file names the authors and the licences.
"""

import random
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from base_images import Label, LabelledImage
from image_variants import ASPECTS
from PIL import Image, ImageChops, ImageFilter, ImageOps
from qt_resources import stored_files

MAX_SIDE = 1024
MIN_SIDE = 100
STUDIO = ["white", "white", "whitesmoke", "lightgray", "beige", "tan", "gray", "black", "skyblue"]
TYPEFACES = [
    "fonts-comic-neue",
    "fonts-crosextra-carlito",
    "fonts-dejavu-core",
    "fonts-liberation2",
]
HANDS = ["fonts-breip", "fonts-dkg-handwriting", "fonts-kristi", "fonts-rufscript"]
GCOMPRIS = "gcompris-qt-data"
SKY = "endless-sky-data"
STAMPS = "tuxpaint-stamps-default"
PLASMA_PHOTOS = "Bythe|Cold|Colorful|Evening|Fallen|Grey|Kite|OneStands|Path|summer"
# Found in the paths of photographs and cut-outs that show writing, which a mirror would garble.
LETTERED = r"sign|money|book|keyboard|calculator|meter|tape|graffiti"


@dataclass(frozen=True)
class Source:
    """A scene is a photograph that figures can stand in; a thing is a cut-out for a studio."""

    kind: str
    package: str
    pattern: str  # a regular expression, found in the path of each image
    limit: int | None = None
    num_held_out: int = 0


# A file belongs to the first source that matches it, and of two alike the earlier one is kept.
SOURCES = [
    Source("drawing", "scratch", r"Backgrounds/.*/(room\d|party|spotl|woods|atom|school2|.*wall1)"),
    Source("drawing", GCOMPRIS, r"details/.*(Gogh|Auvers|Tanguy).*_background"),
    Source("drawing", GCOMPRIS, r"louis-braille/.*/(chart|fireplace|louis|night_printing)"),
    Source("drawing", GCOMPRIS, r"words_sample/", 32),
    Source("drawing", "pysiogame", r"/fc/", 36),
    Source("drawing", "tuxpaint-data", r"starters/(?!.*-back).*png", 8),
    Source("drawing", "wordpress-theme-twentytwentyone", r"assets/images/.*jpg"),
    Source("photo", GCOMPRIS, r"/erase/|_animals/resource/animals/", num_held_out=8),
    Source("photo", GCOMPRIS, r"explore_monuments/", num_held_out=5),
    Source("photo", GCOMPRIS, r"details/.*_background|images/monuments/"),
    Source("photo", GCOMPRIS, r"resource/music/|louis-braille/", num_held_out=4),
    Source("photo", GCOMPRIS, r"images/(others|tools)/", num_held_out=6),
    Source("photo", GCOMPRIS, r"images/fishes/|clickgame/resource/sea", 22),
    Source("photo", GCOMPRIS, r"images/renewable/|solar_system/"),
    Source("photo", "kalzium-data", r"toolpics/", num_held_out=4),
    Source("photo", "kphotoalbum", r"demo/(anne_helene|cold_water|qt-logo|snow)", num_held_out=4),
    # CategoryImages holds crops of these photographs, and the other four are not upright.
    Source("photo", "kphotoalbum", r"demo/(?!Category|grand_canyon_1|new_wave_1|pool_2|wayne)"),
    Source("photo", "lomiri-wallpapers-16.04", r"backgrounds/(?!umang)", num_held_out=4),
    Source("photo", "lomiri-wallpapers-20.04", r"backgrounds/(Infinite|Kleiber)"),
    Source("photo", "mate-backgrounds", r"nature/", num_held_out=2),
    Source("photo", "palapeli-data", r"collection/", num_held_out=2),
    Source("photo", "tuxmath-data", r"backgrounds/"),
    Source("photo", "tuxpaint-data", r"templates/.*jpg", num_held_out=2),
    Source("photo", "gramps", r"example/gramps/.*jpg"),
    Source("photo", "plasma-workspace-wallpapers", rf"/({PLASMA_PHOTOS}).*/2560x1600"),
    Source("photo", "tuxtype-data", r"tuxtype/images/(backgrounds/|hidden|kcas).*jpg"),
    Source("photo", SKY, r"scene/(army|engine|loc)|land/(earthrise|indus|loc|nasa|space|station)"),
    Source("photo", SKY, r"land/(city|mfield)", 20),
    Source("photo", SKY, r"images/land/", 50),  # landscapes, which would crowd out all else
    Source("scene", "scratch", r"Backgrounds/.*jpg", num_held_out=7),
    Source("figure", "scratch", r"Costumes/People/", 70),
    Source("figure", STAMPS, r"stamps/animals/(mammals|birds|marsupials)/(?!.*cartoon)", 70),
    Source("figure", STAMPS, r"stamps/vehicles/(?!.*cartoon)", 35),
    Source("figure", STAMPS, r"stamps/town/(?!.*(cartoon|flags))", 20),
    Source("thing", STAMPS, r"stamps/food/(?!.*cartoon)", 80),
    Source("thing", STAMPS, r"stamps/(household|clothes|hobbies|sports|medical)/(?!.*cartoon)", 90),
    Source("thing", STAMPS, r"stamps/(plants|seasonal|people|animals)/(?!.*cartoon)", 45),
]


def unpack(root: Path) -> None:
    """Each package goes into a folder of its name."""
    packages = sorted({source.package for source in SOURCES}) + TYPEFACES + HANDS
    subprocess.run(["apt-get", "download", "-qq", *packages], cwd=root, check=True)
    for archive in root.glob("*.deb"):
        subprocess.run(["dpkg", "-x", archive, root / archive.name.split("_")[0]], check=True)
    for archive in sorted((root / GCOMPRIS).rglob("*.rcc")):
        for name, content in stored_files(archive):
            if name.suffix == ".webp":
                path = root / GCOMPRIS / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)


def fonts(root: Path, packages: list[str]) -> list[Path]:
    paths = (path for name in packages for path in (root / name).rglob("*.[ot]tf"))
    return sorted(path for path in paths if "Light" not in path.name)


def collect(root: Path, chance: random.Random) -> list[LabelledImage]:
    """The photographs that are held out have no part in any other image."""
    found = _find(root, chance)
    subjects = Counter(_subject(path) for paths in found.values() for path in paths)
    images, scenes = [], []
    for source, paths in found.items():
        # A photograph with a namesake is often another shot of the same thing.
        spare = [path for path in paths if subjects[_subject(path)] == 1][: source.num_held_out]
        for path in paths:
            if source.kind in ("figure", "thing"):
                backdrop = chance.choice(scenes) if source.kind == "figure" else _studio(chance)
                image, kind = _lay_over(backdrop, _load(path), chance), "cut-out"
            else:
                image = _flatten(_load(path))
                kind = "drawing" if source.kind == "drawing" else "photo"
            if source.kind == "scene" and path not in spare:
                scenes.append(image)
            has_text = kind == "drawing" or bool(re.search(LETTERED, str(path.relative_to(root))))
            images.append(
                LabelledImage(image, Label(kind, source.package, path in spare, has_text))
            )
    return images


def _find(root: Path, chance: random.Random) -> dict[Source, list[Path]]:
    """Each source's files, shuffled, without those too small or too like an earlier one."""
    found: dict[Source, list[Path]] = {}
    taken: set[Path] = set()
    prints: list[Image.Image] = []
    for source in SOURCES:
        folder = root / source.package
        paths = [
            path
            for path in sorted(folder.rglob("*"))
            if path.suffix in (".gif", ".jpg", ".png", ".webp")
            and re.search(source.pattern, path.relative_to(folder).as_posix())
            and "mirror" not in path.name
            and path not in taken
        ]
        if not paths:
            raise SystemExit(f"{source.package} has no {source.pattern}: run this on Debian 12")
        taken.update(paths)
        kept = found[source] = []
        for path in chance.sample(paths, len(paths)):
            if len(kept) == source.limit:
                break
            image = _load(path)
            small = _flatten(image).convert("L").resize((16, 16))
            small = ImageOps.autocontrast(small)  # so that a darker copy looks the same
            if max(image.size) >= MIN_SIDE and all(_distance(small, p) > 10 for p in prints):
                prints.append(small)
                kept.append(path)
    return found


def _distance(one: Image.Image, other: Image.Image) -> float:
    difference = ImageChops.difference(one, other)
    return sum(difference.tobytes()) / (one.width * one.height)


def _subject(path: Path) -> str:
    return re.sub(r"background|[^a-z]", "", path.stem.lower())[:10]


def _load(path: Path) -> Image.Image:
    with Image.open(path) as image:
        image.draft("RGB", (MAX_SIDE, MAX_SIDE))
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    upright.thumbnail((MAX_SIDE, MAX_SIDE))
    return upright


def _flatten(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _reshape(image: Image.Image, chance: random.Random) -> Image.Image:
    width, height = chance.choice(ASPECTS)
    scale = min(image.width // width, image.height // height)
    return ImageOps.fit(image, (width * scale, height * scale))


def _studio(chance: random.Random) -> Image.Image:
    paper = Image.new("RGB", (640, 640), chance.choice(STUDIO))
    shade = Image.linear_gradient("L").resize(paper.size).convert("RGB")
    return Image.blend(paper, shade, chance.choice((0, 0, 0.15, 0.3)))


def _lay_over(backdrop: Image.Image, cutout: Image.Image, chance: random.Random) -> Image.Image:
    image = _reshape(backdrop, chance).filter(ImageFilter.GaussianBlur(chance.choice((0, 1, 2))))
    scale = chance.uniform(0.65, 0.95)
    cutout = ImageOps.contain(cutout, (int(image.width * scale), int(image.height * scale)))
    left = (image.width - cutout.width) * chance.uniform(0.2, 0.8)
    top = (image.height - cutout.height) * chance.uniform(0.5, 0.9)
    image.paste(cutout, (int(left), int(top)), cutout)
    return image
