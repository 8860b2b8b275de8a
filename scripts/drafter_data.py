"""Assemble the prompts that the bundled drafter is trained on. The target writes the answers later.

    python scripts/drafter_data.py FOLDER

The first phase writes images/ and manifest.jsonl. It needs Debian 12's apt-get and dpkg, and is
skipped when the manifest is there. The second needs only Pillow, and writes variants/,
train.jsonl, validation.jsonl (other photographs, other questions), validation-5.jsonl (the same
at several tiles) and validation-text.jsonl (no images).
"""

import argparse
import ast
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import base_images
import debian_images
import held_out_texts
from drafter_chats import Chat, training_chats, validation_chats
from drawn_images import draw_all
from image_questions import HELD_OUT, split
from image_variants import write_variants

BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "prompts.py"


def collect_images(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        debian_images.unpack(root)
        images = debian_images.collect(root, random.Random(0))
        typefaces = debian_images.fonts(root, debian_images.TYPEFACES)
        hands = debian_images.fonts(root, debian_images.HANDS)
        images += draw_all(typefaces, hands, random.Random(1))
    base_images.save(folder, images)


def write_prompts(folder: Path) -> None:
    labels = base_images.load(folder)
    held_out = [url for url, label in labels.items() if label.is_held_out]
    training = {url: label for url, label in labels.items() if not label.is_held_out}
    training |= write_variants(folder, training)
    for (kind, source), count in sorted(
        Counter((label.kind, label.source) for label in training.values()).items()
    ):
        print(f"{count:5} {kind}, {source}")

    chance = random.Random(2)
    validation = validation_chats(held_out, chance)
    texts = [Chat([prompt]) for prompt in held_out_texts.PROMPTS]
    banned = benchmark_questions()
    write(folder / "validation.jsonl", validation, banned)
    write(folder / "validation-5.jsonl", [replace(c, is_tiled=True) for c in validation], banned)
    write(folder / "validation-text.jsonl", texts, banned)
    banned += [*split(HELD_OUT), *held_out_texts.PROMPTS]
    write(folder / "train.jsonl", training_chats(training, chance), banned)


def benchmark_questions() -> list[str]:
    """Parsed, since the benchmarks are no package."""
    for node in ast.parse(BENCHMARK.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "QUESTIONS":
            return ast.literal_eval(node.value)
    raise SystemExit(f"{BENCHMARK} has no QUESTIONS to keep out of the data")


def write(path: Path, chats: list[Chat], banned: list[str]) -> None:
    asked = "\n".join({turn.lower() for chat in chats for turn in chat.turns})
    for question in banned:
        if question.lower().rstrip(".?") in asked:
            raise SystemExit(f"{question!r} must stay out of {path.name}: reword what repeats it")
    path.write_text("".join(chat.to_json() + "\n" for chat in chats))
    print(f"{len(chats):5} conversations in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (folder / base_images.MANIFEST).exists():
        collect_images(folder)
    write_prompts(folder)


if __name__ == "__main__":
    main()
