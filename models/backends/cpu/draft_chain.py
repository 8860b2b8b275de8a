"""Runs a drafter in two C calls for each step. From Python, each draft takes a dozen calls."""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from eyrie.models.attention import Span
from eyrie.models.backends.cpu import abi
from eyrie.models.backends.cpu.attention import CpuAttentionMetadata
from eyrie.models.backends.cpu.fused_layers import FusedLayers, scale_address
from eyrie.models.backends.cpu.linear import WEIGHT_DTYPES, PackedLinear
from eyrie.models.backends.cpu.rope import CpuRope
from eyrie.models.backends.cpu.sampling import sampling_struct
from eyrie.models.backends.interface import DenseDrafter
from eyrie.models.kv_cache import PagedKV
from eyrie.models.sampling import SamplingTensors


class CpuFusedDrafter:
    """A `FusedDrafter`. It gives the same bits as `EagleDrafter` does draft by draft."""

    def __init__(
        self, drafter: DenseDrafter, embeddings: Tensor, vocabulary: Tensor, kv: PagedKV
    ) -> None:
        self._owners, self._kv = (drafter, embeddings, vocabulary), kv
        self._layers = layers = FusedLayers(drafter.layers, kv)
        size, head = layers.hidden_size, cast(PackedLinear, drafter.head)
        self._struct = abi.Drafter(
            layers.structs,
            len(layers.structs),
            cast(CpuRope, drafter.layers[0].rope).config,
            abi.address(embeddings, len(embeddings), size, dtype=embeddings.dtype),
            WEIGHT_DTYPES.index(embeddings.dtype),
            cast(PackedLinear, drafter.fc).matrix if drafter.fc else abi.Matrix(),
            scale_address(drafter.feature_scale, size),
            scale_address(drafter.final_scale, size),
            head.matrix,
            abi.address(vocabulary, head.out_features, dtype=torch.int64),
            drafter.norm_before_residual,
            drafter.norm_output,
            drafter.holds_window,
        )
        qkv_size = kv.heads.num_qkv_heads * kv.heads.head_dim
        sizes = size, 2 * size, layers.scratch_size, qkv_size, qkv_size
        *self._offsets, self._scratch_size = accumulate(sizes, initial=0)
        self._vocab_size = len(embeddings)
        self._attended_size = kv.heads.num_heads * kv.heads.head_dim

    def extend(
        self, spans: Sequence[Span], features: Tensor, token_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not all(0 <= token_id < self._vocab_size for token_id in token_ids.tolist()):
            raise ValueError(f"a token is outside the vocabulary of {self._vocab_size}")
        metadata = CpuAttentionMetadata(self._kv, spans)
        count, size = metadata.batch.num_tokens, self._layers.hidden_size
        attended, hidden = (features.new_empty(count, n) for n in (self._attended_size, size))
        abi.library().draft_attend(
            *(self._struct, metadata.batch, self._buffers(metadata, attended, hidden)),
            *(abi.address(features, count, size), abi.address(token_ids, count, dtype=torch.int64)),
        )
        return attended, hidden

    def chain(
        self,
        spans: Sequence[Span],
        num_drafts: int,
        attended: Tensor,
        hidden: Tensor,
        params: SamplingTensors,
    ) -> Tensor:
        if any(s.start + num_drafts - 1 > len(s.pages) * self._kv.page_size for s in spans):
            raise ValueError(f"{num_drafts} drafts are outside their pages")
        metadata, count = CpuAttentionMetadata(self._kv, spans), len(spans)
        logits = hidden.new_empty(count, self._struct.head.out_features)
        drafts = torch.empty(num_drafts, count, dtype=torch.int64)
        abi.library().draft_chain(
            *(self._struct, metadata.batch, self._buffers(metadata, attended, hidden)),
            *(sampling_struct(params, count), num_drafts, logits.data_ptr(), drafts.data_ptr()),
        )
        return drafts.T

    def _buffers(
        self, metadata: CpuAttentionMetadata, attended: Tensor, hidden: Tensor
    ) -> abi.ChainBuffers:
        count = metadata.batch.num_tokens
        scratch = hidden.new_empty(count * self._scratch_size)
        *parts, cos, sin = (scratch.data_ptr() + 4 * count * offset for offset in self._offsets)
        buffers = abi.ChainBuffers(
            abi.address(attended, count, self._attended_size),
            abi.address(hidden, count, self._layers.hidden_size),
            *parts,
            abi.CosSinBuffers(cos, sin),
            metadata.positions.data_ptr(),
        )
        buffers.scratch = scratch  # it must live as long as the struct that points to it
        return buffers
