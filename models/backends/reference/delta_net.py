"""The gated delta net in plain torch, one token after another."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.recurrence import UNIT_EPS, DeltaNetParams, StateMetadata, StateSpan
from eyrie.models.state_cache import StatePool


class ReferenceStateMetadata(StateMetadata):
    def __init__(self, pool: StatePool, spans: Sequence[StateSpan]) -> None:
        self.pool, self._spans = pool, spans

    def delta_net(self, layer: int, params: DeltaNetParams, qkvz: Tensor, ba: Tensor) -> Tensor:
        shape, spans = self.pool.shape, self._spans
        qkv, gates = qkvz.split_with_sizes([shape.num_channels, shape.value_size], 1)
        inputs = torch.cat([qkv, ba], 1).split_with_sizes([span.length for span in spans])
        read = [self._run(layer, params, *each) for each in zip(spans, inputs, strict=True)]
        normed = torch.rms_norm(torch.cat(read), [shape.value_dim], params.norm_scale, params.eps)
        return (normed.flatten(1) * F.silu(gates.float())).to(qkvz.dtype)

    def _run(self, layer: int, params: DeltaNetParams, span: StateSpan, own: Tensor) -> Tensor:
        """What each of the span's queries reads from the state: [tokens, heads, value_dim]."""
        matrices, stored = self.pool.matrices[layer], self.pool.inputs[layer]
        num_earlier = self.pool.shape.kernel_size - 1
        if span.source is None:
            state, inputs = torch.zeros_like(matrices[0]), F.pad(own, (0, 0, num_earlier, 0))
        else:
            state = matrices[span.source]
            inputs = torch.cat([stored[span.source, : num_earlier + span.num_replayed], own])

        read, snapshots = [], span.snapshots
        tokens = zip(*self._prepare(params, inputs.float()), strict=True)
        for count, (query, key, value, strength, decay) in enumerate(tokens, 1):
            state = state * decay
            state = state.addcmul(key.mT, strength * (value - key @ state))
            read.append(query @ state)
            for slot in (slot for num_tokens, slot in snapshots if num_tokens == count):
                kept = inputs[count:] if slot == span.slot else inputs[count:][:num_earlier]
                matrices[slot], stored[slot, : len(kept)] = state, kept
        return torch.stack(read[span.num_replayed :])[:, :, 0]

    def _prepare(self, params: DeltaNetParams, inputs: Tensor) -> list[Tensor]:
        """Queries, keys, values, write strengths and decays, each [tokens, value heads, 1, any]."""
        shape = self.pool.shape
        qkv, b, a = inputs.split_with_sizes([shape.num_channels, *[shape.num_value_heads] * 2], 1)
        qkv = F.silu((qkv.unfold(0, shape.kernel_size, 1) * params.taps.T).sum(-1))
        queries, keys, values = qkv.tensor_split([shape.key_size, 2 * shape.key_size], 1)

        def unit(heads: Tensor) -> Tensor:
            heads = heads.unflatten(1, (-1, shape.key_dim))
            heads = heads * (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
            return heads.repeat_interleave(shape.num_value_heads // shape.num_key_heads, 1)

        strengths = b[-len(qkv) :].sigmoid()
        decays = (-params.decay_rates * F.softplus(a[-len(qkv) :] + params.decay_biases)).exp()
        parts = unit(queries) * shape.key_dim**-0.5, unit(keys), values, strengths, decays
        return [part.reshape(len(qkv), shape.num_value_heads, 1, -1) for part in parts]
