"""One answer of the target with its hidden states, in memory and on disk."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.placement import Placement


@dataclass(frozen=True)
class Example:
    token_ids: Tensor  # [tokens], the prompt and then the answer
    num_prompt_tokens: int
    # [tokens - 1, (taps + 1) * width]: the drafter's taps, then the stream after the last layer
    states: Tensor

    def save(self, path: Path) -> None:
        """Atomic, so that a file which exists is whole."""
        partial = path.with_suffix(".partial")
        tensors = {"token_ids": self.token_ids, "states": self.states}
        save_file(tensors, partial, {"num_prompt_tokens": str(self.num_prompt_tokens)})
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "pt") as file:
            num_prompt_tokens = int(file.metadata()["num_prompt_tokens"])
            return cls(file.get_tensor("token_ids"), num_prompt_tokens, file.get_tensor("states"))

    @property
    def answer_ids(self) -> Tensor:
        return self.token_ids[self.num_prompt_tokens :]


class Recorder:
    """Takes a drafter's place in the pipeline, so that training sees the taps that serving will.

    It is its own `DrafterPlan`. It needs every row to be computed: turn prefix sharing off.
    """

    name = "recorder"
    kv_width = 0
    num_speculative_tokens = 0

    def __init__(self, taps: list[int], num_layers: int) -> None:
        self.boundaries = (*taps, num_layers)
        self._chunks: dict[str, list[Tensor]] = defaultdict(list)

    def load(self, placement: Placement, num_pages: int, page_size: int) -> Self:
        return self

    def propose(self, block: DraftBlock) -> list[list[int]]:
        # bfloat16, because a first token's activations can overflow float16.
        chunks = block.taps.to("cpu", torch.bfloat16).split([span.length for span in block.spans])
        for request_id, span, chunk in zip(block.request_ids, block.spans, chunks, strict=True):
            if span.start == 0:  # new, or computed afresh after a preemption
                self._chunks[request_id].clear()
            self._chunks[request_id].append(chunk.clone())
        return [[] for _ in chunks]

    def take(self, request_id: str, token_ids: list[int], num_prompt_tokens: int) -> Example:
        states = torch.cat(self._chunks.pop(request_id))
        assert len(states) == len(token_ids) - 1
        return Example(torch.tensor(token_ids), num_prompt_tokens, states)
