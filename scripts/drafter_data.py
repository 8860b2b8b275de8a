"""Assemble the prompts that the bundled drafter is trained on. Needs Debian 12's apt-get and dpkg.

    python scripts/drafter_data.py FOLDER

It writes pictures/, train.jsonl, validation.jsonl (other photographs, other questions) and
validation-5.jsonl (some of those at several tiles). The target writes the answers later.
"""

import argparse
import ast
import json
import random
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import debian_pictures
from debian_pictures import Picture
from drawn_pictures import draw_all
from picture_questions import FOLLOW_UPS, HELD_OUT, LONG, PAIRS, SPECIFIC, ask

from eyrie.deploy.training.chats import built_in_chats

BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "decode.py"
CHATS_PER_PICTURE = 12  # encoding a picture costs as much as six answers
NUM_TILED_HELD_OUT = 16


@dataclass(frozen=True)
class Chat:
    turns: list[str]
    urls: tuple[str, ...] = ()
    is_tiled: bool = False
    is_text_first: bool = False

    def to_json(self) -> str:
        first, *rest = self.turns
        images = [{"type": "image_url", "image_url": {"url": url}} for url in self.urls]
        text = {"type": "text", "text": first}
        parts = [text, *images] if self.is_text_first else [*images, text]
        messages = [{"role": "user", "content": parts if images else first}]
        for turn in rest:
            messages += [{"role": "assistant", "content": ""}, {"role": "user", "content": turn}]
        settings = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
        return json.dumps({"messages": messages, **(settings if self.is_tiled else {})})


def distinct(questions: str, count: int, chance: random.Random) -> list[str]:
    asked: dict[str, None] = {}
    while len(asked) < count:
        asked[ask(questions, chance)] = None
    return list(asked)


def training_chats(pictures: dict[str, Picture], chance: random.Random) -> list[Chat]:
    """A picture's chats are adjacent, so that it need be encoded only once."""
    texts = iter(built_in_chats())
    chats = []
    partner = None  # the last picture at one tile, which is likely to be still encoded
    for url, picture in pictures.items():
        is_tiled = chance.random() < 0.05
        num_long = chance.choice((8, 9) if picture.kind in ("photo", "cut-out") else (7, 8))
        questions = distinct(LONG, num_long, chance)
        questions += distinct(SPECIFIC[picture.kind], CHATS_PER_PICTURE - num_long, chance)
        for question in questions:
            num_follow_ups = chance.choice((1, 1, 2)) if chance.random() < 0.12 else 0
            turns = [question, *distinct(FOLLOW_UPS, num_follow_ups, chance)]
            chats.append(Chat(turns, (url,), is_tiled, is_text_first=chance.random() < 0.02))
        if not is_tiled:
            if partner and chance.random() < 0.1:
                chats.append(Chat([ask(PAIRS, chance)], (partner, url)))
            partner = url
        if chance.random() < 0.8:
            chats.append(Chat(next(texts)))
    return chats


def validation_chats(urls: list[str], is_tiled: bool, chance: random.Random) -> list[Chat]:
    return [
        Chat([text], (url,), is_tiled) for url in urls for text in distinct(HELD_OUT, 6, chance)
    ]


def benchmark_questions() -> list[str]:
    """Parsed, since importing the benchmark would load torch."""
    for node in ast.parse(BENCHMARK.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "QUESTIONS":
            return ast.literal_eval(node.value)
    raise SystemExit(f"{BENCHMARK} has no QUESTIONS to keep out of the data")


def write(path: Path, chats: list[Chat]) -> None:
    text = "".join(chat.to_json() + "\n" for chat in chats)
    for question in benchmark_questions():
        if question.lower() in text.lower():
            raise SystemExit(f"{question!r} is the benchmark's: reword it in picture_questions.py")
    path.write_text(text)
    print(f"{len(chats):5} conversations in {path}")


def save(folder: Path, prefix: str, pictures: list[Picture]) -> dict[str, Picture]:
    by_url = {f"pictures/{prefix}{n:04}.jpg": picture for n, picture in enumerate(pictures)}
    for url, picture in by_url.items():
        picture.image.save(folder / url, quality=92)
    for (kind, source), count in sorted(Counter((p.kind, p.source) for p in pictures).items()):
        print(f"{count:5} {prefix}{kind}, {source}")
    return by_url


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        debian_pictures.unpack(root)
        training, held_out = debian_pictures.collect(root, random.Random(0))
        training += draw_all(debian_pictures.fonts(root), random.Random(1))
    chance = random.Random(2)
    chance.shuffle(training)
    chance.shuffle(held_out)
    urls = list(save(folder, "held-out-", held_out))
    write(folder / "validation.jsonl", validation_chats(urls, False, chance))
    write(folder / "validation-5.jsonl", validation_chats(urls[:NUM_TILED_HELD_OUT], True, chance))
    write(folder / "train.jsonl", training_chats(save(folder, "", training), chance))


if __name__ == "__main__":
    main()
