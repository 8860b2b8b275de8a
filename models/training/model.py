"""An Eagle-3 drafter whose weights can be learnt: its loss, its guesses and its checkpoint."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from eyrie.models.backends.reference.rope import Rotary
from eyrie.models.device import Placement
from eyrie.models.layers.decoder_layer import Embedding, RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.target import Target
from eyrie.models.training.features import Example
from eyrie.models.training.init import Origin
from eyrie.models.training.parameters import LearntWeights
from eyrie.models.training.recipe import Recipe
from eyrie.models.training.unroll import Sequences, Step, unroll

_STEP_DECAY = 0.8  # a later draft counts only if the earlier ones were right


class Student:
    """The embeddings and the head are frozen."""

    def __init__(self, target: Target, origin: Origin, placement: Placement, seed: int) -> None:
        self._origin, self._placement = origin, placement
        self.device = placement.device
        spec, names = target.spec, target.spec.names
        theirs = Weights(target.tensors(), placement)
        self._target_norm = RMSNorm(theirs, names.final_norm, spec.width, spec.norm_eps)
        self._target_head = placement.put(theirs[f"{names.head}.weight"][origin.vocabulary])
        self._vocabulary = placement.indices(origin.vocabulary)
        self._is_drafted = torch.zeros(spec.vocab_size, dtype=torch.bool, device=placement.device)
        self._is_drafted[self._vocabulary] = True

        torch.manual_seed(seed)
        drafter = origin.config.describe(spec)
        self._drafter = drafter
        self._assemble(origin.tensors)
        self._rotary = Rotary(drafter.decoder, range(1), placement)
        self._window = drafter.decoder.layers[0].reach.window
        self.parameters = self._weights.parameters

    def loss(self, batch: Sequences, recipe: Recipe) -> Tensor:
        """Cross-entropy with the target's distribution over the draft vocabulary, at each step."""
        # In bfloat16, a large logit would be off by enough to move its label by a tenth.
        with torch.autocast("cuda" if self._placement.is_cuda else "cpu", enabled=False):
            labels = F.linear(self._target_norm(batch.final_states), self._target_head)
        labels = (labels / recipe.label_temperature).softmax(-1)
        # Where the target chose a token that cannot be drafted, the label is only its noise.
        can_draft = self._is_drafted[batch.next_token_ids[batch.drafting]]
        total = labels.new_zeros(())
        for depth, step in enumerate(self._unroll(batch, recipe.unrolled_steps)):
            counts = step.is_valid & can_draft[step.ahead]
            losses = F.cross_entropy(step.logits, labels[step.ahead], reduction="none")
            total = total + _STEP_DECAY**depth * (losses * counts).sum() / counts.sum().clamp(min=1)
        return total

    @torch.no_grad()
    def guess(self, example: Example, num_drafts: int) -> list[list[int]]:
        """What serving drafts after each token of the answer, up to the first that is wrong."""
        batch = self.pack([example])
        choices = [step.logits.argmax(-1) for step in self._unroll(batch, num_drafts)]
        drafts: list[list[int]] = self._vocabulary[torch.stack(choices, 1)].tolist()
        return drafts

    def round_as_saved(self) -> None:
        """So that it guesses as its checkpoint will. It learns no more after this."""
        self._assemble(self._as_saved())

    def checkpoint_files(self) -> dict[str, bytes]:
        """With the embeddings, as the `speculators` package leaves absent ones unset."""
        origin, tensors = self._origin, self._as_saved()
        tensors["d2t"] = origin.vocabulary - torch.arange(len(origin.vocabulary))
        tensors["t2d"] = self._is_drafted.cpu()
        return {
            "config.json": f"{origin.config.model_dump_json(indent=2)}\n".encode(),
            "model.safetensors": save(tensors, {"format": "pt"}),
        }

    def _assemble(self, tensors: Mapping[str, Tensor]) -> None:
        self._weights = LearntWeights(tensors, self._placement)
        self._network = self._drafter.network(self._weights)
        self._embedding = Embedding(self._weights, "embed_tokens", self._drafter.decoder)

    def _as_saved(self) -> dict[str, Tensor]:
        frozen = ("embed_tokens.weight", "lm_head.weight")
        matrices = self._weights.learnt | {name: self._origin.tensors[name] for name in frozen}
        return {name: t.to("cpu", torch.bfloat16, copy=True) for name, t in matrices.items()}

    def pack(self, examples: Sequence[Example]) -> Sequences:
        return Sequences.pack(examples, self._target_head.shape[1], self._window, self._placement)

    def _unroll(self, batch: Sequences, num_steps: int) -> Iterator[Step]:
        return unroll(self._network, self._embedding, self._rotary, batch, num_steps)
