"""One completion by the target with its hidden states, in memory and on disk."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.training.atomic import replacing

_VERSION = "2"


@dataclass(frozen=True)
class Example:
    token_ids: Tensor  # [tokens], the prompt and then the completion
    num_prompt_tokens: int
    # [positions, (auxiliary layers + 1) * hidden size]: the auxiliary hidden states, and then the
    # last layer's. They end at the last token but one, and may begin inside the prompt.
    states: Tensor

    def save(self, path: Path) -> None:
        tensors = {"token_ids": self.token_ids, "states": self.states}
        metadata = {"version": _VERSION, "num_prompt_tokens": str(self.num_prompt_tokens)}
        with replacing(path) as file:
            save_file(tensors, file, metadata)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                length = int(file.metadata()["num_prompt_tokens"])
                return cls(file.get_tensor("token_ids"), length, file.get_tensor("states"))
        except (SafetensorError, KeyError, TypeError):
            raise CheckpointError(f"{path} is damaged; delete it, and run this again") from None

    @property
    def completion_ids(self) -> Tensor:
        return self.token_ids[self.num_prompt_tokens :]

    @property
    def cost(self) -> int:
        """In tokens. Prompts count a little, or a batch would hold hundreds of one-word answers."""
        return max(len(self.completion_ids), len(self.states) // 8)

    def within(self, window: int | None) -> Self:
        """A copy without the prompt's hidden states that lie outside a drafter's window."""
        if not window:
            return self
        return replace(self, states=self.states[-(window + len(self.completion_ids) - 1) :])
