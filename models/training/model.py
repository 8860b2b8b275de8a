"""A trainable Eagle-3 drafter: its loss, its drafts and its checkpoint files."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.device import DeviceConfig
from eyrie.models.layers.embedding import Embedding
from eyrie.models.layers.norm import RMSNorm
from eyrie.models.target import Target
from eyrie.models.training.features import Example
from eyrie.models.training.init import DraftInit
from eyrie.models.training.parameters import TrainableWeights
from eyrie.models.training.recipe import Recipe
from eyrie.models.training.unroll import TrainingBatch, UnrolledStep, unroll

_STEP_DECAY = 0.8  # a later draft counts only if the earlier ones were right


class DraftModel:
    """The embeddings and the head are frozen."""

    def __init__(
        self, target: Target, init: DraftInit, device_config: DeviceConfig, seed: int
    ) -> None:
        self._init, self._device_config = init, device_config
        self.device = device_config.device
        spec, names = target.spec, target.spec.names
        self._backend = ReferenceBackend(device_config)  # the kernels have no gradients
        target_weights = target.weights(self._backend)
        self._target_norm = RMSNorm(
            target_weights, names.final_norm, spec.hidden_size, spec.norm_eps
        )
        self._target_head = device_config.put(
            target.read_head(init.vocabulary).float() * spec.logit_scale
        )
        self._logit_cap = spec.logit_cap
        self._vocabulary = device_config.indices(init.vocabulary)
        self._is_drafted = torch.zeros(
            spec.vocab_size, dtype=torch.bool, device=device_config.device
        )
        self._is_drafted[self._vocabulary] = True

        torch.manual_seed(seed)
        drafter = init.config.describe(spec)
        self._drafter = drafter
        self._assemble(init.tensors)
        self._window = drafter.decoder.caches[0].attention_range.window
        self.parameters = self._weights.parameters

    def loss(self, batch: TrainingBatch, recipe: Recipe) -> Tensor:
        """Cross-entropy with the target's distribution over the draft vocabulary, at each step."""
        # In bfloat16, a large logit would be off by enough to move its label by a tenth.
        with torch.autocast("cuda" if self._device_config.is_cuda else "cpu", enabled=False):
            labels = F.linear(self._target_norm(batch.final_states), self._target_head)
        if self._logit_cap:
            labels = self._backend.soft_cap(labels, self._logit_cap)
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
    def draft(self, example: Example, num_drafts: int) -> list[list[int]]:
        """The drafts that serving would make after each completion token, up to the first miss."""
        batch = self.pack([example])
        choices = [step.logits.argmax(-1) for step in self._unroll(batch, num_drafts)]
        drafts: list[list[int]] = self._vocabulary[torch.stack(choices, 1)].tolist()
        return drafts

    def round_as_saved(self) -> None:
        """Round the weights, so that it drafts as its checkpoint will.

        Do not train it after this.
        """
        self._assemble(self._as_saved())

    @property
    def trainable(self) -> Mapping[str, Tensor]:
        """Views that follow the parameters, under their checkpoint names."""
        return self._weights.trainable

    def checkpoint_config(self) -> bytes:
        return f"{self._init.config.model_dump_json(indent=2)}\n".encode()

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """They include the embeddings, which `speculators` would leave unset."""
        vocabulary = self._init.vocabulary
        offsets = vocabulary - torch.arange(len(vocabulary))
        return self._as_saved() | {"d2t": offsets, "t2d": self._is_drafted.cpu()}

    def checkpoint_files(self) -> dict[str, bytes]:
        weights = save(self.checkpoint_tensors(), {"format": "pt"})
        return {"config.json": self.checkpoint_config(), "model.safetensors": weights}

    def _assemble(self, tensors: Mapping[str, Tensor]) -> None:
        self._weights = TrainableWeights(tensors, self._backend)
        self._network = self._drafter.network(self._weights)
        self._embedding = Embedding(self._weights, "embed_tokens", self._drafter.decoder)

    def _as_saved(self) -> dict[str, Tensor]:
        frozen = ("embed_tokens.weight", "lm_head.weight")
        matrices = self._weights.trainable | {name: self._init.tensors[name] for name in frozen}
        return {name: t.to("cpu", torch.bfloat16, copy=True) for name, t in matrices.items()}

    def pack(self, examples: Sequence[Example]) -> TrainingBatch:
        return TrainingBatch.pack(
            examples, self._target_head.shape[1], self._window, self._device_config
        )

    def _unroll(self, batch: TrainingBatch, num_steps: int) -> Iterator[UnrolledStep]:
        return unroll(self._network, self._embedding, batch, num_steps)
