"""DFlash: one pass over a block of mask tokens makes all of a step's drafts.

The block is the newest token, called the anchor, and then masks. Its tokens see each other both
ways, and see the context through KV that every layer computes straight from the target's states.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

import torch
from torch import Tensor

from eyrie.models.attention import AttentionMetadata, CacheAccess, ForwardContext, Span
from eyrie.models.backends.interface import Layers
from eyrie.models.drafters.chain import target_ids
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.drafters.spec import DrafterSpec
from eyrie.models.errors import CheckpointError
from eyrie.models.kv_layout import KVLayout
from eyrie.models.layers.attention import Attention
from eyrie.models.layers.decoder_layer import DecoderLayer
from eyrie.models.layers.embedding import Embedding
from eyrie.models.layers.norm import RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.sampling import SamplingMetadata, SamplingTensors

# A full batch has thousands of drafts, whose logits would take gigabytes if all were held at once.
_MAX_LOGIT_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class DFlashSpec(DrafterSpec):
    block_size: int
    mask_token_id: int
    # If set, each of the block's tokens predicts the next. Otherwise each mask predicts itself.
    sample_from_anchor: bool
    holds_window: bool  # the whole block sees the window of the token before the anchor

    def __post_init__(self) -> None:
        if self.num_drafts < 1:
            raise CheckpointError(f"its block_size is {self.block_size}, which holds no draft")
        if not 0 <= self.mask_token_id < self.decoder.vocab_size:
            raise CheckpointError(
                f"its mask_token_id is {self.mask_token_id}, "
                f"but its vocabulary has {self.decoder.vocab_size} tokens"
            )

    @property
    def first_draft(self) -> int:
        """The place in the block whose output is the first draft."""
        return 0 if self.sample_from_anchor else 1

    @property
    def num_drafts(self) -> int:
        return self.block_size - self.first_draft


class DFlashDrafter:
    """It sees an image only through the target's hidden states."""

    def __init__(self, weights: Weights, spec: DFlashSpec, num_pages: int, page_size: int) -> None:
        decoder, size = spec.decoder, spec.decoder.hidden_size
        self._spec, self._page_size = spec, page_size
        self._backend, self._device_config = weights.backend, weights.device_config
        self._fc = weights.linear(len(spec.aux_layer_ids) * spec.target_size, {"fc": size})
        self._context_norm = RMSNorm(weights, "hidden_norm", size, decoder.norm_eps)
        self._embedding = Embedding(weights, "embed_tokens", decoder)
        self._layers = [DecoderLayer(weights, decoder, n) for n in range(decoder.num_layers)]
        self._norm = RMSNorm(weights, "norm", size, decoder.norm_eps)
        self._head = weights.linear(size, {"lm_head": spec.draft_vocab_size})
        offsets = weights.stored("d2t", spec.draft_vocab_size)
        self._target_ids = self._device_config.indices(target_ids(offsets))
        self.resize_kv(num_pages)

    def resize_kv(self, num_pages: int) -> None:
        decoder = self._spec.decoder
        (self._kv,) = KVLayout.single(decoder.caches).allocate(
            range(decoder.num_layers), num_pages, self._page_size, self._device_config
        )
        self._store_context = self._backend.make_runner(self._context_forward)
        self._run_blocks = self._backend.make_runner(self._blocks_forward)
        self._segments = self._fuse()

    def propose(self, block: DraftBlock) -> list[list[int]]:
        self._store_context([CacheAccess(self._kv, block.spans)], block.aux_hidden_states)
        drafting = [index for index, count in enumerate(block.num_proposals) if count]
        token_ids = iter(self._draft(block, drafting) if drafting else ())
        return [list(islice(token_ids, count)) for count in block.num_proposals]

    def logits(self, normed: Tensor) -> Tensor:
        scale, cap = self._spec.decoder.logit_scale, self._spec.decoder.logit_cap
        logits = self._head(normed if scale == 1 else normed * scale)
        return self._backend.soft_cap(logits, cap) if cap else logits

    def _draft(self, block: DraftBlock, drafting: Sequence[int]) -> list[int]:
        """Each block is run whole, as it was in training, however few of its drafts are wanted."""
        spec, indices = self._spec, self._device_config.indices
        offsets = list(accumulate((span.length for span in block.spans), initial=0))
        anchors = indices([offsets[i] + block.num_valid[i] - 1 for i in drafting])
        token_ids = anchors.new_full((len(drafting), spec.block_size), spec.mask_token_id)
        token_ids[:, 0] = block.next_token_ids[anchors]
        spans = [self._block_span(block.spans[i], block.num_valid[i]) for i in drafting]
        (normed,) = self._run_blocks([CacheAccess(self._kv, spans)], token_ids.flatten())

        rows, sampling = list[int](), list[SamplingMetadata]()
        for number, index in enumerate(drafting):
            first, count = number * spec.block_size + spec.first_draft, block.num_proposals[index]
            rows += range(first, first + count)
            position = block.sampling[index].positions.start
            sampling.append(
                block.sampling[index]._replace(positions=range(position, position + count))
            )
        return self._sample(
            normed[indices(rows)], SamplingTensors.of(sampling, self._device_config)
        )

    def _sample(self, normed: Tensor, params: SamplingTensors) -> list[int]:
        slices = zip(*(rows.split(_MAX_LOGIT_ROWS) for rows in (normed, *params)), strict=True)
        drafts = [
            self._backend.sample_drafts(
                self.logits(rows), self._target_ids, SamplingTensors(*own), 0
            )
            for rows, *own in slices
        ]
        return torch.cat(drafts).tolist()  # the step's only wait for the GPU

    def _block_span(self, span: Span, num_valid: int) -> Span:
        """Its slots follow the last valid token's, so they are in no page that is shared."""
        start, size = span.start + num_valid, self._spec.block_size
        lag = int(self._spec.holds_window)
        return Span(start, size, span.pages, window_lag=lag, bidirectional=[(start, start + size)])

    def _context_forward(
        self, all_metadata: Sequence[AttentionMetadata], aux_hidden_states: Tensor
    ) -> list[Tensor]:
        """Write the KV for the target's hidden states, in place of that of the last block.

        Positions after a rejection are written too, but are written again before they are read.
        """
        context = ForwardContext(*all_metadata)
        features = self._context_norm(self._fc(aux_hidden_states))
        for layer in self._layers:
            attention = layer.mixer
            assert isinstance(attention, Attention)
            qkv = attention.project(features, context.cos_sin(attention.rope))
            all_metadata[0].rope_and_store(layer.number, qkv)
        return []

    def _blocks_forward(
        self, all_metadata: Sequence[AttentionMetadata], token_ids: Tensor
    ) -> list[Tensor]:
        context, hidden = ForwardContext(*all_metadata), self._embedding(token_ids)
        for layers in self._segments:
            hidden = layers(hidden, context)
        return [self._norm(hidden)]

    def _fuse(self) -> Sequence[Layers]:
        dense = [parts for layer in self._layers if (parts := layer.as_dense())]
        fused = self._backend.fuse_layers(dense, self._kv) if dense else None
        return [fused] if fused else self._layers
