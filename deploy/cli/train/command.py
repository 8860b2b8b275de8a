"""`eyrie train-drafter`: record features, train, evaluate, and write the drafter's model card."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from tqdm import tqdm

from eyrie.actors.acceptance import NUM_DRAFTS, Acceptance
from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.cli.train.conversations import find_conversations
from eyrie.deploy.cli.train.model_card import write_model_card
from eyrie.deploy.cli.train.recording import record_features
from eyrie.deploy.cli.train.workspace import FeatureSpec, Workspace, check_is_free, digest
from eyrie.models.device import DeviceConfig, best_device
from eyrie.models.drafters.plan import BUNDLED, CheckpointPlan
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target
from eyrie.models.training.atomic import replacing
from eyrie.models.training.dataset import FeatureDataset
from eyrie.models.training.features import Example
from eyrie.models.training.init import DraftInit
from eyrie.models.training.model import DraftModel
from eyrie.models.training.recipe import Recipe
from eyrie.models.training.recorder import Recorder
from eyrie.models.training.trainer import Trainer

# Shares of a time budget by which each phase ends.
_RECORDED_BY, _TRAINED_BY, _EVALUATED_BY = 0.55, 0.97, 0.995
_SECONDS_BETWEEN_SAVES = 10.0
_TYPICAL_LENGTH = 512  # the tokens in a typical prompt with its completion


@dataclass(frozen=True)
class TrainingRun:
    started: float  # by the monotonic clock
    out: Path
    per_image: int
    max_tokens: int
    epochs: int
    data: Path | None = None
    init_from: str | None = None
    time_budget: float = math.inf  # seconds

    def deadline(self, share: float) -> float:
        return self.started + share * self.time_budget


def train_drafter(settings: Settings, run: TrainingRun) -> None:
    check_is_free(run.out)
    skipped: dict[str, str] = {}

    def skip(init: str, reason: str) -> None:
        if init not in skipped:
            skipped[init] = reason
            tqdm.write(f"Skipped {init}: {reason if reason.isprintable() else repr(reason)}")

    conversations = find_conversations(run.data, run.per_image, skip)
    plan = PipelinePlan.validate(settings)
    target = plan.target
    if target.vision is None and run.data and run.data.is_dir():
        raise StartupError(f"{target.checkpoint.name} takes no images; give --data as a JSON file")
    init = _continue_from(run.init_from, target) if run.init_from else None
    feature_spec = _feature_spec_of(init, target)
    target.fetch_weights()
    if target.adapter_notice:
        print(f"{target.adapter_notice}.")
    workspace = Workspace(run.out, settings, target, feature_spec, run.max_tokens)
    recipe = Recipe(epochs=run.epochs)

    def gather(is_held_out: bool) -> list[Path]:
        chosen = (c for c in conversations if c.is_held_out == is_held_out)
        return [path for conversation in chosen for path in workspace.features_of(conversation)]

    def training_id() -> str:
        """A digest of the prompts, the recorded features and the recipe."""
        prompts = [workspace.feature_path(conversation, 0).name for conversation in conversations]
        return digest([prompts, len(gather(is_held_out=False)), asdict(recipe), run.init_from])

    if not (state := workspace.load_state(training_id())):
        recording = _for_recording(plan, Recorder(feature_spec.aux_layer_ids, target.spec))
        deadline = run.deadline(_RECORDED_BY)
        asyncio.run(record_features(settings, recording, workspace, conversations, skip, deadline))

    dataset = FeatureDataset(gather(is_held_out=False), target.spec.vocab_size)
    if not dataset.paths:
        advice = "" if run.time_budget == math.inf else " within --time-budget"
        raise StartupError(f"no prompt was completed{advice}, so there is nothing to train on")
    if init:
        known = init.vocabulary
        init = init.with_vocabulary(dataset.most_frequent(len(known), favoured=known), target)
    else:
        init = DraftInit.from_scratch(
            target, recipe, dataset.most_frequent(recipe.draft_vocab_size)
        )
    draft_model = DraftModel(target, init, DeviceConfig(best_device(), torch.float32), recipe.seed)
    torch.backends.cuda.matmul.allow_tf32 = True
    trainer = Trainer(draft_model, dataset, recipe)
    if state:
        trainer.restore(state["trainer"])
        for place, reason in state["skipped"].items():
            skip(place, reason)
    name = training_id()

    def save() -> None:
        workspace.save_state(name, {"trainer": trainer.state(), "skipped": skipped})

    _train(trainer, save, run.deadline(_TRAINED_BY))
    save()  # after a kill, a rerun then writes this same drafter and not a second one
    workspace.write_drafter(draft_model.checkpoint_files())

    draft_model.round_as_saved()
    acceptance, alone = _evaluate(
        draft_model, gather(is_held_out=True), run.deadline(_EVALUATED_BY)
    )
    facts = {
        "Target": target.checkpoint.name,
        **({"Adapter": target.adapters[0].label} if target.adapters else {}),
        "Continued from": run.init_from or "nothing",
        "Data": run.data.resolve().name if run.data else "built-in chats",
        "Image settings": settings.image_settings,
        "Completions trained on": len(dataset.paths),
        "Tokens in them": dataset.num_tokens,
        "Passes over them": round(trainer.progress.num_tokens / dataset.num_tokens, 1),
        "Updates": trainer.progress.num_updates,
        "Recipe": asdict(recipe) | {"max_tokens": run.max_tokens},
    }
    with replacing(run.out / "README.md") as file:
        file.write_text(write_model_card(facts, acceptance, alone), encoding="utf-8")
    workspace.drop_state()
    gain = f"{acceptance.mean_acceptance_length:.2f}" if acceptance.num_steps else "not measured"
    print(f"Wrote {run.out}. Held-out acceptance length: {gain}. Skipped: {len(skipped)}.")


def _continue_from(name: str, target: Target) -> DraftInit:
    checkpoint = Checkpoint(name, BUNDLED) if name == "bundled" else Checkpoint.find(name)
    return DraftInit.from_checkpoint(CheckpointPlan.read(checkpoint, target))


def _feature_spec_of(init: DraftInit | None, target: Target) -> FeatureSpec:
    config = init.config if init else DraftInit.new_config(target, Recipe())
    drafter = config.describe(target.spec)
    return FeatureSpec(drafter.aux_layer_ids, drafter.decoder.caches[0].attention_range.window)


def _for_recording(plan: PipelinePlan, recorder: Recorder) -> PipelinePlan:
    """A plan for throughput.

    Nobody waits for a stream here, so batches are as large as memory allows.
    """
    device_config = DeviceConfig.for_serving(best_device())
    recording = replace(plan, drafter=recorder, device_config=device_config)
    spec, scheduler_config = plan.target.spec, recording.scheduler_config
    token_bytes = (
        spec.kv_size_per_token + recorder.kv_size_per_token
    ) * device_config.dtype.itemsize
    num_seqs, num_tokens = (
        (384, 1024) if device_config.is_cuda else (scheduler_config.max_num_seqs, 512)
    )
    # Finished requests would fill a cache of any size, so it is only as large as running ones need.
    num_slots = max(num_seqs * _TYPICAL_LENGTH, spec.max_positions)
    budget = device_config.memory().total_bytes // 6
    num_slots = min(num_slots, budget // token_bytes)
    num_pages = num_slots // scheduler_config.page_size * len(recording.kv_layout.group_ranges)
    scheduler_config = replace(
        scheduler_config,
        num_pages=num_pages,
        num_states=recording.count_states({tuple(recording.addresses): 2 * budget}, None),
        max_num_seqs=num_seqs,
        max_num_batched_tokens=num_tokens,
    )
    return replace(
        recording,
        scheduler_config=scheduler_config,
        max_model_len=min(spec.max_positions, scheduler_config.max_request_tokens),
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


def _evaluate(
    draft_model: DraftModel, paths: Sequence[Path], deadline: float = math.inf
) -> tuple[Acceptance, Acceptance]:
    """The acceptance with prompt lookup, as Eyrie serves, and that of the drafter alone."""
    both = Acceptance(prompt_lookup=True), Acceptance(prompt_lookup=False)
    for example in map(Example.load, paths):
        proposals = draft_model.draft(example, NUM_DRAFTS)
        for acceptance in both:
            acceptance.replay(example.token_ids.tolist(), example.num_prompt_tokens, proposals)
        if time.monotonic() >= deadline:
            break
    return both
