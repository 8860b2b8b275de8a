"""From a folder of pictures to a drafter's checkpoint and its model card."""

import asyncio
import json
import logging
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from eyrie.actors.blueprint import Blueprint
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.training.answers import plan_questions, record_answers
from eyrie.deploy.training.questions import QUESTIONS
from eyrie.models.drafters.eagle3 import default_boundaries
from eyrie.models.placement import Placement
from eyrie.models.training.features import Example
from eyrie.models.training.trainer import Recipe, Trainer

_MARKER = ".eyrie-training"  # says that a rerun may overwrite what is in the folder
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"}


def train_drafter(
    settings: Settings, data: Path, out: Path, per_picture: int, max_tokens: int, epochs: int
) -> None:
    pictures = sorted(p for p in data.rglob("*") if p.suffix.lower() in _SUFFIXES and p.is_file())
    if len(pictures) < 2:
        raise StartupError(f"--data {data} holds {len(pictures)} pictures; at least 2 are needed")
    if per_picture > len(QUESTIONS):
        raise StartupError(f"--questions is {per_picture}, but only {len(QUESTIONS)} are built in")
    if out.exists() and any(out.iterdir()) and not (out / _MARKER).exists():
        raise StartupError(f"--out {out} holds other files; choose a new or empty folder")
    blueprint = Blueprint.draw(settings)
    _check_target(blueprint)
    # Nothing is being served, so what the drafter's stand-in can see is no news.
    logging.getLogger("eyrie.models.multimodal").setLevel(logging.ERROR)

    (out / "features").mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()
    questions = plan_questions(settings, pictures, per_picture, max_tokens, out / "features")
    skipped = asyncio.run(record_answers(settings, blueprint, questions))
    for picture, reason in skipped.items():
        print(f"Skipped {str(picture)!r}: {reason}")
    answered = [question for question in questions if question.picture not in skipped]
    lessons = [question.path for question in answered if not question.is_held_out]
    held_out = [question.path for question in answered if question.is_held_out]
    if not lessons:
        raise StartupError(f"no picture in {data} is left to train on")

    recipe = Recipe(epochs=epochs)
    trainer = Trainer(blueprint.target, lessons, recipe, Placement.on_cpu("float32"))
    with tqdm(trainer.train(), "Training", trainer.num_updates, unit="update") as progress:
        for loss in progress:
            progress.set_postfix(loss=f"{loss:.2f}", refresh=False)
    trainer.save(out)

    gain = f"{trainer.tokens_a_step(held_out):.2f}" if held_out else "not measured"
    facts = {
        "Target": settings.target_name,
        "Image settings": json.dumps(settings.image_settings),
        "Pictures": len({question.picture for question in answered}),
        "Answers trained on, written by the target": len(lessons),
        "Tokens in them": sum(len(Example.load(path).answer_ids) for path in lessons),
        "Recipe": json.dumps(asdict(recipe)),
        f"Tokens a step on {len(held_out)} held-out answers (greedy, 3 drafts, replayed)": gain,
    }
    lines = ["# Eagle-3 drafter", "", *(f"- {name}: `{value}`" for name, value in facts.items())]
    (out / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"Wrote {out}. Held-out tokens a step: {gain}. Pictures skipped: {len(skipped)}.")


def _check_target(blueprint: Blueprint) -> None:
    target = blueprint.target
    if target.vision is None:
        raise StartupError(f"{target.checkpoint.name} takes no images, and training needs them")
    if sorted(set(taps := default_boundaries(target.spec))) != taps:
        raise StartupError(f"the target has {target.spec.num_layers} layers; Eagle-3 needs 7")
