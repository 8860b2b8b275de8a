"""One stream's decoding speed through `eyrie serve`, beside transformers' `generate` in float32.

    python benchmarks/decode.py [--rounds N] [flags for eyrie serve]

Both describe the twelve photos in benchmarks/photos greedily, at one tile an image. They take
turns, photo by photo, so that a machine whose speed drifts treats them alike. Speed counts the
tokens after each answer's first, over the time after it. Run nothing else meanwhile.
"""

import argparse
import json
import time
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import torch
from client import Server, data_url
from PIL import Image
from prompts import MAX_TOKENS, MODEL, PHOTOS, QUESTIONS
from servers import run_eyrie
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.generation import BaseStreamer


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


def ask(server: Server, photo: Path, question: str) -> Answer:
    reply = server.ask(question, data_url(photo.read_bytes()))
    return Answer(reply.text, reply.num_tokens, reply.arrivals[-1] - reply.arrivals[0])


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
    with run_eyrie(*flags) as eyrie:
        ask(eyrie, PHOTOS[0], "Is this a photograph?")  # to warm up
        reference.answer(PHOTOS[0], "Is this a photograph?")
        steps_before = eyrie.metric("decode_steps")
        for turn in range(options.rounds):
            questions = cycle(QUESTIONS[turn % 4 :] + QUESTIONS[: turn % 4])
            for photo, question in zip(PHOTOS, questions, strict=False):
                ours.append(ask(eyrie, photo, question))
                theirs.append(reference.answer(photo, question))
        steps = eyrie.metric("decode_steps") - steps_before
    figures = {
        "answers": len(ours),
        "tokens": sum(answer.num_tokens for answer in ours),
        "acceptance_length": sum(answer.num_tokens - 1 for answer in ours) / steps,
        "eyrie_tokens_per_second": speed(ours),
        "transformers_tokens_per_second": speed(theirs),
        "speed_up": speed(ours) / speed(theirs),
    }
    differences = [
        gap_at_difference(a, b) for a, b in zip(ours, theirs, strict=True) if a.text != b.text
    ]
    figures = {name: round(value, 2) for name, value in figures.items()}
    print(json.dumps(figures | {"logit_gaps_where_answers_differ": differences}, indent=2))


if __name__ == "__main__":
    main()
