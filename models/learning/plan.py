"""An Eagle-3 drafter that goes on learning: where it is stored, and what it starts from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import torch

from eyrie.models.backends.interface import Backend
from eyrie.models.drafters.chain import MAX_ADAPTIVE_DRAFTS, EagleDrafter
from eyrie.models.drafters.eagle3 import Eagle3Spec
from eyrie.models.drafters.interface import DrafterPlan
from eyrie.models.drafters.plan import CheckpointPlan
from eyrie.models.errors import CheckpointError
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.learning.drafter import LearningDrafter
from eyrie.models.learning.folder import DrafterFolder
from eyrie.models.target import Target
from eyrie.models.training.init import DraftInit
from eyrie.models.training.recipe import Recipe


@dataclass(frozen=True)
class LearningPlan:
    """A `DrafterPlan`. Learning changes the weights and the draft vocabulary, but no shape."""

    folder: DrafterFolder
    target: Target
    start: CheckpointPlan | None  # None if it learns from nothing
    spec: Eagle3Spec
    lookahead, min_draft_slots = 1, 0
    reads_every_token = True
    num_speculative_tokens = 3
    max_draft_length = MAX_ADAPTIVE_DRAFTS

    @classmethod
    def read(cls, path: Path, target: Target, default: DrafterPlan | None) -> Self:
        """It starts from the drafter in the folder, or else from `default`."""
        folder = DrafterFolder(path, target.checkpoint.name)
        stored = folder.find()
        start = CheckpointPlan.read(stored, target) if stored else default
        try:
            if not isinstance(start, CheckpointPlan | None):
                raise CheckpointError(f"cannot continue {start.name}: only an Eagle-3 can be")
            config = DraftInit.config_of(start) if start else DraftInit.new_config(target, Recipe())
        except CheckpointError as error:
            way_out = "" if stored or not start else "; add --drafter none to learn a new drafter"
            raise CheckpointError(f"--learn-drafter {error}{way_out}") from None
        return cls(folder, target, start, config.describe(target.spec))

    @property
    def name(self) -> str:
        start = self.start.name if self.start else "nothing"
        path = str(self.folder.path)
        return f"learning in {path}" + ("" if start == path else f" from {start}")

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        """The last layer's hidden states give the target's logits, which the drafter learns."""
        return tuple(sorted({*self.spec.aux_layer_ids, self.target.spec.num_layers}))

    @property
    def kv_size_per_token(self) -> int:
        return self.spec.decoder.kv_size_per_token + self.activation_size_per_token

    @property
    def activation_size_per_token(self) -> int:
        return (len(self.spec.aux_layer_ids) + 1) * self.spec.target_size

    @property
    def attention_range(self) -> AttentionRange:
        return self.spec.decoder.caches[0].attention_range

    def load(self, backend: Backend, num_pages: int, page_size: int) -> LearningDrafter:
        if self.start:
            embeddings = self.start.weights(backend)["embed_tokens.weight"]
            drafter = cast(EagleDrafter, self.start.load(backend, 1, page_size))
        else:
            embeddings, drafter = self.target.tensors()[self._embeddings_name], None
        wanted = [*self.spec.aux_layer_ids, self.target.spec.num_layers]
        order = [self.aux_layer_ids.index(layer_id) for layer_id in wanted]
        return LearningDrafter(self.spec, backend, embeddings, order, drafter, num_pages, page_size)

    def read_init(self) -> DraftInit:
        if self.start:
            init = DraftInit.from_checkpoint(self.start)
            return replace(init, tensors=dict(init.tensors))  # before a promotion replaces the file
        return DraftInit.from_scratch(
            self.target, Recipe(), torch.arange(self.spec.draft_vocab_size)
        )

    @property
    def _embeddings_name(self) -> str:
        return f"{self.target.spec.names.embeddings}.weight"
