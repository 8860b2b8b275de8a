"""Endless traffic of three kinds, for a drafter to learn from. No prompt comes twice."""

import io
import random
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from client import data_url
from PIL import Image, ImageOps
from prompts import PHOTOS

from eyrie.deploy.cli.train.questions import QUESTIONS

Prompt = tuple[str, str | None]  # a question, and perhaps a photo


def _items(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split("|")]


def _fill(templates: str, **lists: str) -> list[str]:
    """Every way to fill the templates, in a fixed random order."""
    ways = [dict(zip(lists, each, strict=True)) for each in product(*map(_items, lists.values()))]
    prompts = sorted({template.format(**way) for template in _items(templates) for way in ways})
    random.Random(0).shuffle(prompts)
    return prompts


def product_descriptions() -> Iterator[Prompt]:
    prompts = _fill(
        """Write a product description for a {quality} {thing}, aimed at {buyer}. |
        Our shop sells a {quality} {thing} to {buyer}. Write the text for its page.""",
        quality="""lightweight | handmade | waterproof | foldable | vintage | recycled | compact |
            luxurious | cheap | colourful | sturdy | second-hand""",
        thing="""backpack | desk lamp | kettle | tent | notebook | bicycle helmet | sofa | watch |
            umbrella | frying pan | keyboard | jacket | speaker | suitcase | bookshelf | yoga mat |
            camera | blanket | water bottle | garden chair | pair of boots | toolbox | mirror |
            coffee grinder | kite | pram | guitar | fishing rod | chess set | bird feeder""",
        buyer="""students | new parents | hikers | pensioners | office workers | teenagers |
            artists | commuters | teachers | tourists""",
    )
    return ((prompt, None) for prompt in prompts)


def gardening_chat() -> Iterator[Prompt]:
    prompts = _fill(
        """How do I grow {plant} {place} in {season}? |
        I have {plant} {place}, and {trouble}. What should I do? |
        It is {season} and {trouble}. Can I still save my {plant}? |
        How often should I water and feed {plant} {place}? |
        Is {season} a good time to prune or move {plant}? Why? |
        What are the usual mistakes with {plant} {place}?""",
        plant="""tomatoes | roses | basil | strawberries | lavender | potatoes | tulips | ferns |
            carrots | apple trees | chillies | lettuces | orchids | beans | pumpkins | mint |
            sunflowers | blueberries | onions | grapes | dahlias | cucumbers | figs | peas""",
        place="""on a balcony | in clay soil | in a greenhouse | in pots | in the shade |
            in a raised bed | by the sea | on a windowsill""",
        season="early spring | midsummer | autumn | winter",
        trouble="""the leaves are turning yellow | slugs are eating everything | nothing flowers |
            there are white spots on the stems | the roots have rotted | aphids have arrived |
            there was a frost last night | the soil dries out in a day""",
    )
    return ((prompt, None) for prompt in prompts)


def image_questions(photos: Sequence[Path] = PHOTOS) -> Iterator[Prompt]:
    """Each photo is a new crop of one of these, and is asked four questions."""
    chance = random.Random(0)
    while True:
        image = Image.open(chance.choice(photos)).convert("RGB")
        side = int(min(image.size) * chance.uniform(0.5, 1))
        left, top = (chance.randint(0, size - side) for size in image.size)
        image = image.crop((left, top, left + side, top + side)).resize((512, 512))
        jpeg = io.BytesIO()
        (ImageOps.mirror(image) if chance.random() < 0.5 else image).save(jpeg, "JPEG")
        yield from product(chance.sample(QUESTIONS, 4), [data_url(jpeg.getvalue())])
