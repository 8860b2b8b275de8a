"""What every framework is asked to do, and the form in which it reports."""

from base64 import b64encode
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = (Path(__file__).parents[4] / "benchmarks" / "photos" / "cat.jpg").read_bytes()
PHOTO_URL = f"data:image/jpeg;base64,{b64encode(PHOTO).decode()}"
DESCRIBE = "What is in this image? Answer in one sentence."
LABEL = "What animal is this?"
WEATHER = "What is the weather in Oslo?"
GREEDY = {"temperature": 0, "max_tokens": 64}

cities_looked_up = []


def get_weather(city: Literal["Cairo", "Oslo"]) -> str:
    """Look up today's weather in a city."""
    cities_looked_up.append(city)
    return "It is snowing."


class Label(BaseModel):
    animal: Literal["dog", "cat", "horse"]


class Report(BaseModel):
    description: str
    streamed: list[str]
    label: Label  # only its form is checked, since the small model may choose wrongly
    forecasts: list[str]  # the answers after the tool's result: one whole, and one streamed
    cities: list[str]


def report(**results):
    print(Report(cities=cities_looked_up, **results).model_dump_json())
