"""One stream's decoding speed through `eyrie serve`, beside transformers' `generate` in float32.

    python benchmarks/decode.py [--rounds N] [flags for eyrie serve]

Both describe the twelve photos in benchmarks/photos greedily, at one tile an image. They take
turns, photo by photo, so that a machine whose speed drifts treats them alike. Speed counts the
tokens after each answer's first, over the time after it. Run nothing else meanwhile.
"""

import argparse
import base64
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from urllib.request import urlopen

import openai
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.generation import BaseStreamer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = sorted((Path(__file__).parent / "photos").glob("*.jpg"))
QUESTIONS = [  # none of them is among those that the bundled drafter was trained on
    "Describe this image in detail.",
    "What is going on in this picture? Explain at length.",
    "Write a detailed caption for a reader who cannot see this.",
    "Describe the colours, shapes and background of this image in detail.",
]
MAX_TOKENS = 128


@dataclass(frozen=True)
class Answer:
    text: str
    num_tokens: int
    seconds: float  # from its first token to its last
    gaps: tuple[tuple[str, float], ...] = ()  # the text up to each token, and its lead in logits


class Transformers(BaseStreamer):
    def __init__(self) -> None:
        self._processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": 512})
        self._model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        self._arrivals: list[float] = []

    def answer(self, photo: Path, question: str) -> Answer:
        content = [{"type": "image"}, {"type": "text", "text": question}]
        prompt = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self._processor([Image.open(photo)], prompt, return_tensors="pt")
        self._arrivals.clear()
        with torch.inference_mode():
            output = self._model.generate(
                **inputs,
                max_new_tokens=MAX_TOKENS,
                do_sample=False,
                streamer=self,
                output_logits=True,
                return_dict_in_generate=True,
            )
        token_ids = output.sequences[0, inputs.input_ids.shape[1] :]
        texts = [
            self._processor.decode(token_ids[: count + 1], skip_special_tokens=True)
            for count in range(len(token_ids))
        ]
        best, second = torch.cat(output.logits).topk(2).values.T
        gaps = tuple(zip(texts, (best - second).tolist(), strict=True))
        _prompt, *arrivals = self._arrivals
        return Answer(texts[-1], len(token_ids), arrivals[-1] - arrivals[0], gaps)

    def put(self, value: torch.Tensor) -> None:
        self._arrivals.append(time.perf_counter())

    def end(self) -> None:
        pass


class Eyrie:
    def __init__(self, url: str) -> None:
        self._url = url
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")

    def answer(
        self, photo: Path | None, question: str, temperature: float = 0, seed: int = 0
    ) -> Answer:
        content: list[dict[str, object]] = [{"type": "text", "text": question}]
        if photo:
            url = "data:image/jpeg;base64," + base64.b64encode(photo.read_bytes()).decode()
            content.insert(0, {"type": "image_url", "image_url": {"url": url}})
        text, arrivals = "", []
        for chunk in self._client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": content}],
            temperature=temperature,
            seed=seed,
            max_tokens=MAX_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
        ):
            if chunk.choices:
                arrivals.append(time.perf_counter())
                text += chunk.choices[0].delta.content
        return Answer(text, chunk.usage.completion_tokens, arrivals[-1] - arrivals[0])

    def decode_steps(self) -> float:
        with urlopen(f"{self._url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return next(f.samples[0].value for f in families if f.name == "eyrie:decode_steps")


@contextmanager
def serving(flags: list[str]) -> Iterator[Eyrie]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("eyrie"), "serve", "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not any("Eyrie is serving" in line for line in server.stdout):
                sys.exit("eyrie serve did not come up")
            yield Eyrie(f"http://127.0.0.1:{port}")
        finally:
            server.terminate()
            server.communicate()


def speed(answers: list[Answer]) -> float:
    return sum(a.num_tokens - 1 for a in answers) / sum(a.seconds for a in answers)


def gap_at_difference(ours: Answer, theirs: Answer) -> float:
    """How far transformers' token led its runner-up where the texts part: near 0 is a tie."""
    gaps = (gap for text, gap in theirs.gaps if not ours.text.startswith(text))
    return next(gaps, theirs.gaps[-1][1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--rounds", type=int, default=1, help="4 asks every question of every photo"
    )
    options, flags = parser.parse_known_args()
    ours, theirs, reference = [], [], Transformers()
    with serving(flags) as eyrie:
        for contestant in eyrie, reference:
            contestant.answer(PHOTOS[0], "Is this a photograph?")  # to warm up
        steps_before = eyrie.decode_steps()
        for turn in range(options.rounds):
            questions = cycle(QUESTIONS[turn % 4 :] + QUESTIONS[: turn % 4])
            for photo, question in zip(PHOTOS, questions, strict=False):
                ours.append(eyrie.answer(photo, question))
                theirs.append(reference.answer(photo, question))
        steps = eyrie.decode_steps() - steps_before
    figures = {
        "answers": len(ours),
        "tokens": sum(answer.num_tokens for answer in ours),
        "tokens_a_step": sum(answer.num_tokens - 1 for answer in ours) / steps,
        "eyrie_tokens_a_second": speed(ours),
        "transformers_tokens_a_second": speed(theirs),
        "speed_up": speed(ours) / speed(theirs),
    }
    differences = [
        gap_at_difference(a, b) for a, b in zip(ours, theirs, strict=True) if a.text != b.text
    ]
    figures = {name: round(value, 2) for name, value in figures.items()}
    print(json.dumps(figures | {"logit_gaps_where_answers_differ": differences}, indent=2))


if __name__ == "__main__":
    main()
