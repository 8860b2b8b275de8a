"""`eyrie train-drafter`: the target answers, a drafter learns, and a card says how well."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from tqdm import tqdm

from eyrie.actors.plan import Blueprint
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.cli.train.acceptance import NUM_DRAFTS, Acceptance
from eyrie.deploy.cli.train.conversations import find_conversations
from eyrie.deploy.cli.train.model_card import write_card
from eyrie.deploy.cli.train.recording import record_answers
from eyrie.deploy.cli.train.workspace import View, Workspace, check_is_free, digest
from eyrie.models.device import Placement, best_device
from eyrie.models.drafters.plan import BUNDLED, EaglePlan
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target
from eyrie.models.training.atomic import replacing
from eyrie.models.training.dataset import Lessons
from eyrie.models.training.features import Example
from eyrie.models.training.init import Origin
from eyrie.models.training.model import Student
from eyrie.models.training.recipe import Recipe
from eyrie.models.training.recorder import Recorder
from eyrie.models.training.trainer import Trainer

# Shares of a time budget by which each phase ends.
_ANSWERED_BY, _TRAINED_BY, _JUDGED_BY = 0.55, 0.97, 0.995
_SECONDS_BETWEEN_SAVES = 10.0
_USUAL_LENGTH = 512  # of a prompt with its answer, in tokens


@dataclass(frozen=True)
class Job:
    started: float  # by the monotonic clock
    out: Path
    per_picture: int
    max_tokens: int
    epochs: int
    data: Path | None = None
    init_from: str | None = None
    time_budget: float = math.inf  # seconds

    def deadline(self, share: float) -> float:
        return self.started + share * self.time_budget


def train_drafter(settings: Settings, job: Job) -> None:
    check_is_free(job.out)
    skipped: dict[str, str] = {}

    def skip(origin: str, reason: str) -> None:
        if origin not in skipped:
            skipped[origin] = reason
            tqdm.write(f"Skipped {origin}: {reason if reason.isprintable() else repr(reason)}")

    conversations = find_conversations(job.data, job.per_picture, skip)
    blueprint = Blueprint.sketch(settings)
    target = blueprint.target
    if target.vision is None and job.data and job.data.is_dir():
        raise StartupError(f"{target.checkpoint.name} takes no images; give --data as a JSON file")
    origin = _continue_from(job.init_from, target) if job.init_from else None
    view = _view_of(origin, target)
    target.fetch_weights()
    if target.adapter_notice:
        print(f"{target.adapter_notice}.")
    workspace = Workspace(job.out, settings, target, view, job.max_tokens)
    recipe = Recipe(epochs=job.epochs)

    def gather(is_held_out: bool) -> list[Path]:
        chosen = (c for c in conversations if c.is_held_out == is_held_out)
        return [path for conversation in chosen for path in workspace.answers_to(conversation)]

    def name_training() -> str:
        """Changes with the prompts, the answers at hand and the recipe."""
        prompts = [workspace.answer_path(conversation, 0).name for conversation in conversations]
        return digest([prompts, len(gather(is_held_out=False)), asdict(recipe), job.init_from])

    if not (state := workspace.load_state(name_training())):
        recording = _for_recording(blueprint, Recorder(view.taps, target.spec))
        deadline = job.deadline(_ANSWERED_BY)
        asyncio.run(record_answers(settings, recording, workspace, conversations, skip, deadline))

    lessons = Lessons(gather(is_held_out=False), target.spec.vocab_size)
    if not lessons.paths:
        advice = "" if job.time_budget == math.inf else " within --time-budget"
        raise StartupError(f"no prompt was answered{advice}, so there is nothing to train on")
    if origin:
        known = origin.vocabulary
        origin = origin.drafting(lessons.most_frequent(len(known), favoured=known), target)
    else:
        origin = Origin.fresh(target, recipe, lessons.most_frequent(recipe.draft_vocab_size))
    student = Student(target, origin, Placement(best_device(), torch.float32), recipe.seed)
    torch.backends.cuda.matmul.allow_tf32 = True
    trainer = Trainer(student, lessons, recipe)
    if state:
        trainer.restore(state["trainer"])
        for place, reason in state["skipped"].items():
            skip(place, reason)
    name = name_training()

    def save() -> None:
        workspace.save_state(name, {"trainer": trainer.state(), "skipped": skipped})

    _train(trainer, save, job.deadline(_TRAINED_BY))
    save()  # so that after a kill, a rerun writes this very drafter and not a second one
    workspace.write_drafter(student.checkpoint_files())

    student.round_as_saved()
    acceptance, alone = _judge(student, gather(is_held_out=True), job.deadline(_JUDGED_BY))
    facts = {
        "Target": target.checkpoint.name,
        "Continued from": job.init_from or "nothing",
        "Data": job.data.resolve().name if job.data else "built-in chats",
        "Image settings": settings.image_settings,
        "Answers trained on": len(lessons.paths),
        "Tokens in them": lessons.num_tokens,
        "Passes over them": round(trainer.progress.num_tokens / lessons.num_tokens, 1),
        "Updates": trainer.progress.num_updates,
        "Recipe": asdict(recipe) | {"max_tokens": job.max_tokens},
    }
    with replacing(job.out / "README.md") as file:
        file.write_text(write_card(facts, acceptance, alone), encoding="utf-8")
    workspace.drop_state()
    gain = f"{acceptance.tokens_a_step:.2f}" if acceptance.num_steps else "not measured"
    print(f"Wrote {job.out}. Held-out tokens a step: {gain}. Skipped: {len(skipped)}.")


def _continue_from(name: str, target: Target) -> Origin:
    checkpoint = Checkpoint(name, BUNDLED) if name == "bundled" else Checkpoint.find(name)
    return Origin.continuing(EaglePlan.read(checkpoint, target))


def _view_of(origin: Origin | None, target: Target) -> View:
    if origin:
        drafter = origin.config.describe(target.spec)
        return View(drafter.boundaries, drafter.decoder.layers[0].reach.window)
    if target.spec.num_layers < 7:  # the usual taps would not be distinct and in order
        raise StartupError(f"the target has {target.spec.num_layers} layers; Eagle-3 needs 7")
    return View.usual(target.spec)


def _for_recording(blueprint: Blueprint, recorder: Recorder) -> Blueprint:
    """Nobody waits for a stream here, so batches are as large as memory allows."""
    placement = Placement.for_serving(best_device())
    spec, limits = blueprint.target.spec, blueprint.limits
    token_bytes = (spec.kv_width + recorder.kv_width) * placement.dtype.itemsize
    num_seqs, num_tokens = (384, 1024) if placement.is_cuda else (limits.max_num_seqs, 512)
    # Finished answers fill whatever pool there is, so it is no larger than running ones can use.
    num_slots = max(num_seqs * _USUAL_LENGTH, spec.max_positions)
    num_slots = min(num_slots, placement.memory().total_bytes // 6 // token_bytes)
    num_pages = num_slots // limits.page_size
    limits = replace(
        limits, num_pages=num_pages, max_num_seqs=num_seqs, max_num_batched_tokens=num_tokens
    )
    return replace(
        blueprint,
        drafter=recorder,
        placement=placement,
        limits=limits,
        max_model_len=min(spec.max_positions, limits.max_request_tokens),
    )


def _train(trainer: Trainer, save: Callable[[], None], deadline: float) -> None:
    save_at = time.monotonic()
    layout = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
    with tqdm(desc="Training", total=1, initial=trainer.progress.share, bar_format=layout) as bar:
        for loss in trainer.train(deadline):
            bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
            bar.update(trainer.progress.share - bar.n)
            if (now := time.monotonic()) >= save_at:
                save()
                # A large drafter is saved less often, so that saving takes a twentieth at most.
                save_at = now + max(_SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - now))


def _judge(
    student: Student, paths: Sequence[Path], deadline: float = math.inf
) -> tuple[Acceptance, Acceptance]:
    """As Eyrie serves it, and without the drafts that Eyrie copies from earlier text."""
    both = Acceptance(copy_repeats=True), Acceptance(copy_repeats=False)
    for example in map(Example.load, paths):
        guesses = student.guess(example, NUM_DRAFTS)
        for acceptance in both:
            acceptance.replay(example.token_ids.tolist(), example.num_prompt_tokens, guesses)
        if time.monotonic() >= deadline:
            break
    return both
