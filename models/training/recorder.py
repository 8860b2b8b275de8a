"""Takes the drafter's place in the pipeline, and records the hidden states that it is sent."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from eyrie.models.attention import Span
from eyrie.models.backends.interface import Backend
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.spec import DecoderSpec
from eyrie.models.training.features import Example


class Recorder:
    """A drafter and its own `DrafterPlan`. It keeps hidden states in pages, for prefix hits."""

    name = "recorder"
    num_speculative_tokens = max_draft_length = min_draft_slots = 0
    lookahead = 1
    reads_every_token = True
    attention_range = AttentionRange()

    def __init__(self, aux_layer_ids: Sequence[int], target: DecoderSpec) -> None:
        wanted = [*aux_layer_ids, target.num_layers]
        self.aux_layer_ids = tuple(sorted(set(wanted)))
        self.kv_size_per_token = self.activation_size_per_token = len(wanted) * target.hidden_size
        self._order = [self.aux_layer_ids.index(boundary) for boundary in wanted]
        self._chunks: dict[str, list[np.ndarray]] = {}
        self._ends: dict[str, int] = {}

    def load(self, backend: Backend, num_pages: int, page_size: int) -> Self:
        self._page_size = page_size
        self.resize_kv(num_pages)
        return self

    def resize_kv(self, num_pages: int) -> None:
        # The states are bfloat16, because a first token's activations can overflow float16. NumPy
        # copies single rows far faster than torch, but lacks that type, so it is given their bits.
        self._pool = np.empty((num_pages * self._page_size, self.kv_size_per_token), np.int16)

    def propose(self, block: DraftBlock) -> list[list[int]]:
        parts = block.aux_hidden_states.chunk(len(self.aux_layer_ids), 1)
        states = torch.cat([parts[at] for at in self._order], 1).bfloat16().cpu()
        rest = states.view(torch.int16).numpy()
        for request_id, span in zip(block.request_ids, block.spans, strict=True):
            chunk, rest = rest[: span.length], rest[span.length :]
            if self._ends.get(request_id) != span.start:  # new, or back from a preemption
                self._chunks[request_id] = [self._pool[self._slots(span, 0, span.start)]]
            self._pool[self._slots(span, span.start, span.end)] = chunk
            self._chunks.setdefault(request_id, []).append(chunk.copy())
            self._ends[request_id] = span.end
        return [[] for _ in block.spans]

    def take(self, request_id: str, token_ids: list[int], num_prompt_tokens: int) -> Example | None:
        """The part of a completion that has hidden states.

        A request that was cut off may have none.
        """
        self._ends.pop(request_id, None)
        chunks = self._chunks.pop(request_id, [])
        num_states = min(sum(map(len, chunks)), len(token_ids) - 1)
        if num_states < num_prompt_tokens:
            return None
        kept = torch.tensor(token_ids[: num_states + 1])
        states = torch.from_numpy(np.concatenate(chunks)[:num_states]).view(torch.bfloat16)
        return Example(kept, num_prompt_tokens, states)

    def _slots(self, span: Span, start: int, end: int) -> list[int]:
        size = self._page_size
        return [span.pages[at // size] * size + at % size for at in range(start, end)]
