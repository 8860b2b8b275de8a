"""The hyperparameters of a training run. They are plain data, so that `--help` needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    epochs: int = 4
    tokens_per_update: int = 1024  # or up to four times this, given more than 512 updates a pass
    learning_rate: float = 4e-3
    weight_decay: float = 0.1
    unrolled_steps: int = 2
    label_temperature: float = 0.7  # sharper than the target, since drafts are greedy
    seed: int = 0

    # These shape a new drafter. One that is continued keeps its own sizes.
    draft_vocab_size: int = 4096
    window: int = 128  # a sliding window makes a long prompt look like training's short ones
