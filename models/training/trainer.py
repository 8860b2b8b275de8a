"""Teaches a fresh Eagle-3 drafter the target's distribution, and writes its checkpoint."""

import math
import random
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from eyrie.models.drafters.eagle3 import default_boundaries
from eyrie.models.drafters.formats.speculators import Eagle3Config, SpeculatorsConfig, Verifier
from eyrie.models.layers import Embedding, RMSNorm
from eyrie.models.placement import Placement
from eyrie.models.rotary import Rotary
from eyrie.models.target import Target
from eyrie.models.training.features import Example
from eyrie.models.training.muon import Muon
from eyrie.models.training.parameters import LearntWeights
from eyrie.models.training.unroll import Sequences, Step, unroll
from eyrie.models.weights import Weights


@dataclass(frozen=True)
class Recipe:
    epochs: int = 4
    answers_per_batch: int = 8
    learning_rate: float = 4e-3
    weight_decay: float = 0.1
    unrolled_steps: int = 2
    label_temperature: float = 0.7  # sharper than the target, since drafts are greedy
    draft_vocab_size: int = 4096
    # Training prompts are short. With a window, a long prompt looks no different from them.
    window: int = 128
    seed: int = 0


class Trainer:
    """The embeddings and the head are the target's, frozen. Examples are read as they are used."""

    def __init__(
        self, target: Target, examples: Sequence[Path], recipe: Recipe, placement: Placement
    ) -> None:
        self._examples, self._recipe, self._placement = list(examples), recipe, placement
        spec, names = target.spec, target.spec.names
        theirs = Weights(target.tensors(), placement)
        self._embedding = Embedding(theirs, names.embeddings, spec)
        self._target_norm = RMSNorm(theirs, names.final_norm, spec.width, spec.norm_eps)

        self._vocabulary = _most_frequent(examples, spec.vocab_size, recipe.draft_vocab_size)
        self._is_drafted = torch.zeros(spec.vocab_size, dtype=torch.bool, device=placement.device)
        self._is_drafted[self._vocabulary] = True
        head = theirs.stored(f"{names.head}.weight", spec.vocab_size, spec.width)
        self._head = placement.put(head[self._vocabulary])

        torch.manual_seed(recipe.seed)
        self._config = _configure(target, recipe, len(self._vocabulary))
        given = {
            "lm_head.weight": self._head,
            "norm.weight": theirs.vector(f"{names.final_norm}.weight", spec.width),
        }
        self._weights = LearntWeights(given, placement)
        drafter = self._config.describe(spec)
        self._network = drafter.network(self._weights)
        self._rotary = Rotary(drafter.decoder, range(1), placement)

    @property
    def num_updates(self) -> int:
        return self._recipe.epochs * math.ceil(len(self._examples) / self._recipe.answers_per_batch)

    def train(self) -> Iterator[float]:
        """Yields the loss after each update."""
        recipe, parameters = self._recipe, self._weights.parameters
        matrices, vectors = ([p for p in parameters if p.ndim == ndim] for ndim in (2, 1))
        optimizers = [
            Muon(matrices, recipe.learning_rate, recipe.weight_decay),
            torch.optim.AdamW(vectors, recipe.learning_rate, (0.9, 0.95), weight_decay=0),
        ]
        schedules = [LambdaLR(optimizer, self._rate_after) for optimizer in optimizers]
        shuffler = random.Random(recipe.seed)
        for _ in range(recipe.epochs):
            paths = shuffler.sample(self._examples, len(self._examples))
            for first in range(0, len(paths), recipe.answers_per_batch):
                loss = self._loss(paths[first : first + recipe.answers_per_batch])
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                for optimizer, schedule in zip(optimizers, schedules, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
                yield loss.item()

    @torch.no_grad()
    def tokens_a_step(self, paths: Sequence[Path], num_drafts: int = 3) -> float:
        """What serving would gain on these answers, found by replaying them."""
        num_tokens = num_steps = 0
        for path in paths:
            batch, _ = self._pack([path])
            guesses = [
                step.is_valid & (self._guess(step) == batch.next_token_ids[step.rows])
                for step in self._unroll(batch, num_drafts)
            ]
            num_accepted = torch.stack(guesses).cumprod(0).sum(0).tolist()
            row, last = 0, len(num_accepted) - 1
            while row < last:
                row += 1 + num_accepted[row]
                num_steps += 1
            num_tokens += last
        return num_tokens / max(num_steps, 1)

    def save(self, folder: Path) -> None:
        """The embeddings are left out: whoever loads the drafter borrows the target's."""
        matrices = self._weights.learnt | {"lm_head.weight": self._head}
        tensors = {name: t.to("cpu", torch.bfloat16) for name, t in matrices.items()}
        tensors["d2t"] = self._vocabulary - torch.arange(len(self._vocabulary))
        tensors["t2d"] = self._is_drafted.cpu()
        save_file(tensors, folder / "model.partial", {"format": "pt"})
        (folder / "config.json").write_text(self._config.model_dump_json(indent=2) + "\n")
        shutil.copymode(folder / "config.json", folder / "model.partial")  # else it is private
        (folder / "model.partial").replace(folder / "model.safetensors")

    def _rate_after(self, num_updates: int) -> float:
        """A short warm-up, then a straight line down to zero."""
        warmed = (num_updates + 1) / (0.03 * self.num_updates + 1)
        return min(warmed, 1 - num_updates / self.num_updates)

    def _loss(self, paths: Sequence[Path]) -> Tensor:
        batch, final_states = self._pack(paths)
        labels = F.linear(self._target_norm(final_states), self._head)
        labels = (labels / self._recipe.label_temperature).softmax(-1)
        total = labels.new_zeros(())
        for depth, step in enumerate(self._unroll(batch, self._recipe.unrolled_steps)):
            # Where the target chose a token that cannot be drafted, the label is only its noise.
            counts = step.is_valid & self._is_drafted[batch.next_token_ids[step.rows]]
            losses = F.cross_entropy(step.logits, labels[step.rows], reduction="none")
            total = total + 0.8**depth * (losses * counts).sum() / counts.sum().clamp(min=1)
        return total

    def _pack(self, paths: Sequence[Path]) -> tuple[Sequences, Tensor]:
        examples = [Example.load(path) for path in paths]
        states = self._placement.put(torch.cat([example.states for example in examples]))
        width = self._head.shape[1]
        batch = Sequences(
            [len(example.states) for example in examples],
            [example.num_prompt_tokens for example in examples],
            states[:, :-width],
            self._placement.indices(torch.cat([example.token_ids[1:] for example in examples])),
        )
        return batch, states[:, -width:]

    def _unroll(self, batch: Sequences, num_steps: int) -> Iterator[Step]:
        window = self._recipe.window
        return unroll(self._network, self._embedding, self._rotary, batch, window, num_steps)

    def _guess(self, step: Step) -> Tensor:
        return self._placement.indices(self._vocabulary)[step.logits.argmax(-1)]


def _most_frequent(examples: Sequence[Path], vocab_size: int, count: int) -> Tensor:
    """Ascending ids. Ties go to the lower id, which in most vocabularies is the commoner token."""
    uses = torch.zeros(vocab_size, dtype=torch.int64)
    for path in examples:
        uses += Example.load(path).answer_ids.bincount(minlength=vocab_size)
    return uses.argsort(descending=True, stable=True)[:count].sort().values


def _configure(target: Target, recipe: Recipe, draft_vocab_size: int) -> Eagle3Config:
    spec = target.spec
    verifier = Verifier(name_or_path=target.checkpoint.name, architectures=[target.architecture])
    return Eagle3Config(
        speculators_config=SpeculatorsConfig(verifier=verifier),
        transformer_layer_config={
            "model_type": "llama",
            "vocab_size": spec.vocab_size,
            "hidden_size": spec.width,
            "intermediate_size": spec.layers[-1].mlp.active_width,
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "num_attention_heads": spec.num_heads,
            "num_key_value_heads": spec.num_kv_heads,
            "head_dim": spec.head_dim,
            "rms_norm_eps": spec.norm_eps,
            "max_position_embeddings": spec.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
            "layer_types": ["sliding_attention"],
            "sliding_window": recipe.window,
        },
        draft_vocab_size=draft_vocab_size,
        eagle_aux_hidden_state_layer_ids=default_boundaries(spec),
        fc_norm=True,
        norm_output=True,
    )
