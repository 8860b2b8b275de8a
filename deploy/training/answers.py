"""Has the target answer questions through the serving engine, and stores its hidden states."""

import asyncio
import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from eyrie.actors.blueprint import Blueprint
from eyrie.actors.local import LocalPipeline
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import EyrieError, WorkerLostError
from eyrie.cluster.settings import Settings
from eyrie.deploy.admission import Admission
from eyrie.deploy.data_urls import to_data_url
from eyrie.deploy.engine import Engine
from eyrie.deploy.schema import ChatBody
from eyrie.deploy.training.questions import QUESTIONS
from eyrie.models.drafters.eagle3 import default_boundaries
from eyrie.models.training.features import Recorder

_TEMPERATURE = 0.6
_HOLD_OUT_EVERY = 25


@dataclass(frozen=True)
class Question:
    picture: Path
    text: str
    max_tokens: int
    is_held_out: bool  # answered greedily, and used only to judge the drafter
    path: Path  # named for all that decides its content, so a rerun can tell that it is done


def plan_questions(
    settings: Settings, pictures: Sequence[Path], per_picture: int, max_tokens: int, folder: Path
) -> list[Question]:
    questions, distinct = [], dict[str, Path]()
    for picture in pictures:  # a copy must not be held out while its twin is trained on
        distinct.setdefault(_fingerprint(picture), picture)
    for number, (content, picture) in enumerate(distinct.items(), 1):
        is_held_out = number % min(_HOLD_OUT_EVERY, len(distinct)) == 0
        for text in random.Random(content).sample(QUESTIONS, per_picture):
            facts = [
                settings.model,
                settings.image_settings,
                content,
                text,
                max_tokens,
                is_held_out,
            ]
            name = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
            path = folder / f"{name}.safetensors"
            questions.append(Question(picture, text, max_tokens, is_held_out, path))
    return questions


async def record_answers(
    settings: Settings, blueprint: Blueprint, questions: Sequence[Question]
) -> dict[Path, str]:
    """Writes each missing answer to its `path`. Returns the pictures it skipped, with reasons."""
    missing = [question for question in questions if not question.path.exists()]
    spec = blueprint.target.spec
    recorder = Recorder(default_boundaries(spec), spec.num_layers)
    limits = replace(blueprint.limits, share_prefixes=False)
    blueprint = replace(blueprint, drafter=recorder, limits=limits)
    engine = Engine(Admission(settings, blueprint), Coordinator(LocalPipeline(blueprint), limits))
    skipped: dict[Path, str] = {}

    async def answer_some(queue: Iterator[Question]) -> None:
        for question in queue:
            try:
                job = await engine.admit(_body(question))
                async for _ in engine.stream(job):
                    pass
            except WorkerLostError:
                raise
            except (EyrieError, OSError) as error:
                skipped[question.picture] = str(error)
            else:
                request = job.request
                example = recorder.take(request.id, request.token_ids, request.num_prompt_tokens)
                example.save(question.path)
            progress.update()

    done = len(questions) - len(missing)
    with tqdm(desc="Answering", total=len(questions), initial=done, unit="answer") as progress:
        try:
            queue = iter(missing)
            await asyncio.gather(*(answer_some(queue) for _ in range(limits.max_num_seqs)))
        finally:
            engine.coordinator.close()
    return skipped


def _fingerprint(picture: Path) -> str:
    try:
        return hashlib.sha256(picture.read_bytes()).hexdigest()
    except OSError:  # it is reported when its turn to be answered comes
        return str(picture)


def _body(question: Question) -> ChatBody:
    image = {"type": "image_url", "image_url": {"url": to_data_url(question.picture.read_bytes())}}
    content = [image, {"type": "text", "text": question.text}]
    return ChatBody.parse(
        {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": question.max_tokens,
            "temperature": 0 if question.is_held_out else _TEMPERATURE,
            "seed": int(question.path.stem[:15], 16),
        }
    )
