"""Trains a drafter on served requests, and promotes a candidate that beats the served drafter."""

import math
import os
import time
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor

from eyrie.actors.acceptance import NUM_DRAFTS, Acceptance
from eyrie.cluster.learning import LearnerStatus, Promotion
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from eyrie.models.learning.buffer import ReplayBuffer
from eyrie.models.learning.online import OnlineTrainer
from eyrie.models.learning.plan import LearningPlan
from eyrie.models.training.features import Example
from eyrie.models.training.model import DraftModel
from eyrie.models.training.recipe import Recipe

ONLINE_RECIPE = Recipe(epochs=8, learning_rate=3e-3)
_MIN_REQUESTS = 12  # to judge a candidate on, with at least two updates' worth of tokens
_MIN_STANDARD_ERRORS = 2  # by which a candidate must win
_KEPT_PROMOTIONS = 100


class Learner:
    """It does its work in short steps, so that its caller can stop it when requests arrive."""

    def __init__(
        self,
        plan: LearningPlan,
        device: torch.device,
        buffer_bytes: int,
        recipe: Recipe = ONLINE_RECIPE,
    ) -> None:
        self._folder, self._recipe = plan.folder, recipe
        self._vocab_size = plan.target.spec.vocab_size
        device_config = DeviceConfig(device, torch.float32)
        self.trainer = OnlineTrainer(plan.target, plan.read_init(), device_config, recipe)
        self._buffer = ReplayBuffer(buffer_bytes, recipe.epochs, recipe.seed)
        self._served = self.trainer.make_candidate()
        self._promotions = deque[Promotion](maxlen=_KEPT_PROMOTIONS)
        self._num_rejections = self._num_trained_tokens = self._judged_updates = 0
        self._write_error: str | None = None
        is_stored = self._folder.find() is not None
        self._version = (self._folder.read_version() or 0) if is_stored else 0
        if not is_stored:
            self._store()

    @property
    def status(self) -> LearnerStatus:
        return LearnerStatus(
            os.getpid(),
            self._version,
            tuple(self._promotions),
            self._num_rejections,
            len(self._buffer),
            self._buffer.num_bytes,
            self._num_trained_tokens,
            self._can_judge or self._buffer.has_tokens_due,
            self._write_error,
        )

    def add(self, examples: Iterable[Example]) -> None:
        for example in examples:
            if example.states.isfinite().all():
                self._buffer.add(example)

    def step(self) -> None:
        if self._can_judge:
            if self.trainer.num_updates > self._judged_updates:
                self._judge(self.trainer.make_candidate(), list(self._buffer.held_out))
            self._buffer.release_held_out()
            known = self.trainer.vocabulary
            self.trainer.set_vocabulary(self._buffer.choose_vocabulary(known, self._vocab_size))
        elif self._buffer.has_tokens_due:
            examples = self._buffer.sample(self._recipe.tokens_per_update)
            self.trainer.update(examples)
            self._num_trained_tokens += sum(len(example.completion_ids) for example in examples)

    def served_tensors(self) -> dict[str, Tensor]:
        """For `LearningDrafter.swap`."""
        tensors = self._served.checkpoint_tensors()
        del tensors["embed_tokens.weight"]
        return tensors

    @property
    def _can_judge(self) -> bool:
        held_out, min_tokens = self._buffer.held_out, 2 * self._recipe.tokens_per_update
        if self._buffer.is_held_out_full:
            return True
        return len(held_out) >= _MIN_REQUESTS and sum(e.cost for e in held_out) >= min_tokens

    def _judge(self, candidate: DraftModel, examples: Sequence[Example]) -> None:
        """A paired test of the steps that each request would take."""
        self._judged_updates = self.trainer.num_updates
        before, after = _count_steps(self._served, examples), _count_steps(candidate, examples)
        saved = [old - new for old, new in zip(before, after, strict=True)]
        error = stdev(saved) / math.sqrt(len(saved)) if saved[1:] else math.inf
        if not saved or fmean(saved) <= _MIN_STANDARD_ERRORS * error:
            self._num_rejections += 1
            return
        self._served, self._version = candidate, self._version + 1
        num_tokens = sum(len(example.completion_ids) - 1 for example in examples)
        lengths = num_tokens / sum(before), num_tokens / sum(after)
        self._promotions.append(Promotion(self._version, time.time(), len(examples), *lengths))
        self._store()

    def _store(self) -> None:
        """On a full disk the folder keeps its last drafter, and the new one is served anyway."""
        try:
            served = self._served
            self._folder.write(
                served.checkpoint_config(), served.checkpoint_tensors(), self._version
            )
            self._write_error = None
        except (OSError, CheckpointError) as error:
            self._write_error = str(error)


def _count_steps(draft_model: DraftModel, examples: Sequence[Example]) -> list[int]:
    counts = []
    for example in examples:
        acceptance, drafts = Acceptance(prompt_lookup=False), draft_model.draft(example, NUM_DRAFTS)
        acceptance.replay(example.token_ids.tolist(), example.num_prompt_tokens, drafts)
        counts.append(acceptance.num_steps)
    return counts
