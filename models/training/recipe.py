"""The choices that make up a training run. Plain data, so that `--help` needs no torch."""

from dataclasses import dataclass, replace
from typing import Self

_MUCH_DATA = 1_000_000  # answer tokens
_LARGEST_UPDATE = 8192 * 576  # tokens times the model's width, which bounds an update's memory


@dataclass(frozen=True)
class Recipe:
    epochs: int = 4
    tokens_per_update: int = 1024
    learning_rate: float = 4e-3
    head_rate: float = 0.0  # the head's learning rate, as a share of that
    weight_decay: float = 0.1
    unrolled_steps: int = 2
    label_temperature: float = 0.7  # sharper than the target, since drafts are greedy
    seed: int = 0

    # These shape a new drafter. One that is continued keeps its own.
    draft_vocab_size: int = 4096
    window: int = 128  # with one, a long prompt looks no different from training's short ones

    def grown_for(self, num_tokens: int, width: int) -> Self:
        """Much data is learnt in larger updates, and can teach a drafter more."""
        if num_tokens < _MUCH_DATA:
            return self
        per_update = max(self.tokens_per_update, min(num_tokens // 512, _LARGEST_UPDATE // width))
        return replace(self, tokens_per_update=per_update, unrolled_steps=3, draft_vocab_size=8192)
