"""Which conversations are held about which images, as lines for `eyrie train-drafter`."""

import json
import random
from dataclasses import dataclass

from base_images import Label
from image_questions import FOLLOW_UPS, HELD_OUT, LONG, OPEN, PAIRS, SPECIFIC, ask

from eyrie.deploy.cli.train.built_in_chats import built_in_chats

CHATS_PER_IMAGE = 11  # encoding an image costs as much as six answers
CHATS_PER_HELD_OUT_IMAGE = 6
TILED_SHARE = 0.06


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


def training_chats(labels: dict[str, Label], chance: random.Random) -> list[Chat]:
    """An image's chats are adjacent, so that it need be encoded only once."""
    groups = [[Chat(turns)] for turns in built_in_chats()]
    partner = None  # the last image at one tile
    for url in chance.sample(list(labels), len(labels)):
        is_tiled = chance.random() < TILED_SHARE
        questions = distinct(LONG, chance.choice((8, 8, 8, 9)), chance)
        questions.append(ask(OPEN, chance))
        num_left = CHATS_PER_IMAGE - len(questions)
        questions += distinct(SPECIFIC[labels[url].kind], num_left, chance)
        chats = []
        for question in questions:
            num_follow_ups = chance.choice((1, 1, 2)) if chance.random() < 0.12 else 0
            turns = [question, *distinct(FOLLOW_UPS, num_follow_ups, chance)]
            chats.append(Chat(turns, (url,), is_tiled, is_text_first=chance.random() < 0.02))
        if not is_tiled:
            if partner and chance.random() < 0.1:
                chats.append(Chat([ask(PAIRS, chance)], (url, partner)))
            partner = url
        groups.append(chats)
    chance.shuffle(groups)
    return [chat for group in groups for chat in group]


def validation_chats(urls: list[str], chance: random.Random) -> list[Chat]:
    return [
        Chat([question], (url,))
        for url in urls
        for question in distinct(HELD_OUT, CHATS_PER_HELD_OUT_IMAGE, chance)
    ]
