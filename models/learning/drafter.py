"""A drafter whose weights are replaced while it serves, and which collects training examples.

It keeps the target's hidden states in its pages. So an example has its prompt after a prefix hit,
and new weights compute their own KV for a cached page when a request first reads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from eyrie.models.attention import Span, list_slots
from eyrie.models.backends.interface import Backend
from eyrie.models.drafters.chain import EagleDrafter
from eyrie.models.drafters.eagle3 import Eagle3Spec
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.kv_cache import make_pool
from eyrie.models.learning.examples import ExampleCollector
from eyrie.models.loading.weights import Weights

_MAX_PROMPT_ROWS = 512  # in an example, for a drafter without a sliding window
_REFRESHED_ROWS = 256  # at a time, to bound the working memory


class LearningDrafter:
    """`swap` and `examples.take` may be called from another thread."""

    def __init__(
        self,
        spec: Eagle3Spec,
        backend: Backend,
        embeddings: Tensor,
        order: Sequence[int],
        drafter: EagleDrafter | None,
        num_pages: int,
        page_size: int,
    ) -> None:
        """`order` picks the drafter's auxiliary layers from a block's, and then the last layer."""
        self._spec, self._backend, self._device_config = spec, backend, backend.device_config
        # Moved now, so that the cache is sized around it and no swap makes another copy.
        self._embeddings = embeddings.to(self._device_config.device)
        self._order = order
        self._range = spec.decoder.caches[0].attention_range
        self._page_size = page_size
        self.drafter = self._newest = drafter
        self.examples = ExampleCollector()
        self.resize_kv(num_pages)

    def resize_kv(self, num_pages: int) -> None:
        num_slots, device = num_pages * self._page_size, self._device_config.device
        shape = num_slots, len(self._order) * self._spec.target_size
        self._states = make_pool(shape, self._device_config.dtype, device)
        self._next_token_ids = make_pool((num_slots,), torch.int64, device)
        self._is_stale = np.ones(num_pages, bool)  # the drafter in use has not written the page
        if self.drafter:
            self.drafter.resize_kv(num_pages)

    def swap(self, tensors: Mapping[str, Tensor]) -> None:
        """Load these weights, which lack the embeddings. The next step uses them."""
        weights = Weights({**tensors, "embed_tokens.weight": self._embeddings}, self._backend)
        self._newest = EagleDrafter(weights, self._spec, 1, self._page_size)

    def propose(self, block: DraftBlock) -> list[list[int]]:
        if (newest := self._newest) and newest is not self.drafter:
            if self.drafter:
                self.drafter.close()  # there is room for only one KV cache
                self._device_config.release_cached_memory()  # torch cannot while capturing graphs
            self.drafter = newest
            newest.resize_kv(len(self._is_stale))
            self._is_stale[:] = True
        parts = block.aux_hidden_states.split(self._spec.target_size, 1)
        states = torch.cat([parts[at] for at in self._order], 1)
        slots = self._slots(block.spans)
        self._states.index_copy_(0, slots, states)
        self._next_token_ids.index_copy_(0, slots, block.next_token_ids)
        self._collect(block, states)
        if self.drafter is None:
            return [[] for _ in block.spans]
        for span in block.spans:
            self._refresh(self.drafter, span)
        return self.drafter.propose(replace(block, aux_hidden_states=self._aux_part(states)))

    def _collect(self, block: DraftBlock, states: Tensor) -> None:
        offsets = accumulate((span.length for span in block.spans), initial=0)
        rows = zip(block.request_ids, block.spans, block.num_valid, offsets, strict=False)
        for (request_id, span, count, at), is_wanted in zip(rows, block.may_learn, strict=True):
            end = span.start + count
            if is_wanted and self.examples.wants(request_id, span.start):
                own = block.next_token_ids[at : at + count], states[at : at + count]
            elif is_wanted and self.examples.is_new(request_id):
                first = max(self._range.first_attended(end - 1), end - _MAX_PROMPT_ROWS)
                own = self._read(span._replace(start=first, length=end - first))
            else:
                continue
            # A first token's activations can overflow float16.
            on_host = own[0].to("cpu", copy=True), own[1].to("cpu", torch.bfloat16, copy=True)
            self.examples.add(request_id, end, *on_host)

    def _refresh(self, drafter: EagleDrafter, span: Span) -> None:
        """With one layer, a position's KV depends only on its own hidden states and next token."""
        size = self._page_size
        first_page = self._range.first_attended(span.start) // size
        pages = np.asarray(span.pages[first_page : -(-span.end // size)])
        stale = np.flatnonzero(self._is_stale[pages])
        if len(stale) == 0:
            return
        for start in range((first_page + stale[0]) * size, span.start, _REFRESHED_ROWS):
            earlier = span._replace(start=start, length=min(_REFRESHED_ROWS, span.start - start))
            next_token_ids, states = self._read(earlier)
            drafter.extend([earlier], self._aux_part(states), next_token_ids)
        self._is_stale[pages] = False

    def _read(self, span: Span) -> tuple[Tensor, Tensor]:
        slots = self._slots([span])
        return self._next_token_ids.index_select(0, slots), self._states.index_select(0, slots)

    def _aux_part(self, states: Tensor) -> Tensor:
        return states[:, : -self._spec.target_size]

    def _slots(self, spans: Sequence[Span]) -> Tensor:
        return self._device_config.indices(list_slots(spans, self._page_size))
