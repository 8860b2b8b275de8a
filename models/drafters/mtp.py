"""Multi-token prediction (MTP): one module for each draft, stored in the target's checkpoint.

At position i, module d reads the previous module's state there and token i+d+1, and predicts token
i+d+2. Module 0 reads the target's state. So the last d positions of module d are computed from
drafts, and the next step computes them again from the real tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from eyrie.models.attention import AttentionMetadata, CacheAccess, ForwardContext, Span, list_slots
from eyrie.models.backends.interface import Backend
from eyrie.models.drafters.interface import DraftBlock, DrafterPlan
from eyrie.models.drafters.mtp_head import MtpHeadPlan
from eyrie.models.errors import CheckpointError
from eyrie.models.kv_cache import AttentionRange, make_pool
from eyrie.models.kv_layout import KVLayout
from eyrie.models.layers.decoder_layer import load_layer
from eyrie.models.layers.embedding import Embedding, LMHead
from eyrie.models.layers.norm import Norm, RMSNorm, identity
from eyrie.models.loading.weights import Weights
from eyrie.models.multimodal import SupportsMultiModalEmbeddings
from eyrie.models.sampling import SamplingTensors
from eyrie.models.spec import DecoderSpec, MtpHeadSpec, MtpSpec
from eyrie.models.target import Target

_DEFAULT_MODULES = 3  # each one runs on every token, whether or not a step wants its draft


def find_mtp(target: Target) -> MtpSpec | MtpHeadSpec | None:
    """A fine-tuned or converted checkpoint often has the modules in its config, but not stored."""
    spec = target.spec.mtp
    return spec if spec and any(name.startswith(spec.body) for name in target.tensors()) else None


def read_mtp(target: Target, num_drafts: int | None) -> DrafterPlan:
    """The target's own drafter, of either kind."""
    if (spec := find_mtp(target)) is None:
        raise CheckpointError(f"{target.checkpoint.name} has no MTP modules that Eyrie supports")
    if isinstance(spec, MtpHeadSpec):
        return MtpHeadPlan(target, spec)
    if num_drafts and num_drafts > len(spec.layers):
        raise CheckpointError(
            f"--num-speculative-tokens is {num_drafts}, but {target.checkpoint.name} has "
            f"{len(spec.layers)} MTP modules, and each makes one draft"
        )
    return MtpPlan(target, replace(spec, layers=spec.layers[: num_drafts or _DEFAULT_MODULES]))


@dataclass(frozen=True)
class MtpPlan:
    """A `DrafterPlan` for the first few of a target's modules."""

    target: Target
    spec: MtpSpec
    name = "mtp"
    min_draft_slots = 0
    reads_every_token = True

    @property
    def decoder(self) -> DecoderSpec:
        return replace(self.target.spec, layers=self.spec.layers)

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return (self.target.spec.num_layers,)

    @property
    def kv_size_per_token(self) -> int:
        return self.decoder.kv_size_per_token + self.decoder.hidden_size

    @property
    def activation_size_per_token(self) -> int:
        conv_size = sum(cache.conv.num_channels for cache in self.decoder.caches)
        return conv_size + self.decoder.hidden_size

    @property
    def attention_range(self) -> AttentionRange:
        return KVLayout.single(self.decoder.caches).group_ranges[0]

    @property
    def lookahead(self) -> int:
        return len(self.spec.layers)

    num_speculative_tokens = max_draft_length = lookahead

    def load(self, backend: Backend, num_pages: int, page_size: int) -> "MtpDrafter":
        weights = self.target.weights(backend)
        return MtpDrafter(weights, self.decoder, self.spec, num_pages, page_size)


class MtpModule:
    def __init__(
        self, body: Weights, decoder: DecoderSpec, number: int, is_hidden_first: bool
    ) -> None:
        weights, size = body.under(f"layers.{number}"), decoder.hidden_size
        self._hidden_norm = RMSNorm(weights, "hidden_norm", size, decoder.norm_eps)
        self._embedding_norm = RMSNorm(weights, "embed_norm", size, decoder.norm_eps)
        self._input = weights.linear(2 * size, {"input_proj": size})
        self._layer, self._is_hidden_first = load_layer(body, decoder, number), is_hidden_first

    def __call__(
        self, metadata: Sequence[AttentionMetadata], hidden: Tensor, embeddings: Tensor
    ) -> list[Tensor]:
        """A `ForwardPass`."""
        parts = [self._hidden_norm(hidden), self._embedding_norm(embeddings)]
        joined = torch.cat(parts if self._is_hidden_first else parts[::-1], -1)
        return [self._layer(self._input(joined), ForwardContext(*metadata))]


class MtpDrafter(SupportsMultiModalEmbeddings):
    """It uses the target's embeddings, with their norm, and its LM head."""

    def __init__(
        self, weights: Weights, decoder: DecoderSpec, spec: MtpSpec, num_pages: int, page_size: int
    ) -> None:
        self._embedding = Embedding(weights, decoder.names.embeddings, decoder)
        self.head, body = LMHead(weights, decoder), weights.under(spec.body)
        self._modules = [
            MtpModule(body, decoder, number, spec.is_hidden_first)
            for number in range(decoder.num_layers)
        ]
        self._chain_norm: Norm = identity
        if spec.has_chain_norm:
            self._chain_norm = RMSNorm(body, "chain_norm", decoder.hidden_size, decoder.norm_eps)
        self._backend, self._device_config = weights.backend, weights.device_config
        self._vocabulary = self._device_config.indices(np.arange(decoder.vocab_size))
        self._decoder, self._page_size = decoder, page_size
        self.resize_kv(num_pages)

    def resize_kv(self, num_pages: int) -> None:
        decoder, device_config = self._decoder, self._device_config
        caches = KVLayout.single(decoder.caches).allocate(
            range(decoder.num_layers), num_pages, self._page_size, device_config
        )
        self._kv_of = {number: kv for kv in caches for number in kv.pools}
        self._runners = [self._backend.make_runner(module) for module in self._modules]
        shape = num_pages * self._page_size, decoder.hidden_size
        # By slot, for the positions that are computed again.
        self._target_states = make_pool(shape, device_config.dtype, device_config.device)

    def propose(self, block: DraftBlock) -> list[list[int]]:
        indices, num_modules = self._device_config.indices, len(self._modules)
        spans = [
            span._replace(start=span.start - count, length=span.length + count)
            for span, count in zip(block.spans, block.num_redone, strict=True)
        ]
        self._target_states.index_copy_(0, self._slots(block.spans), block.aux_hidden_states)
        hidden = self.head.norm(self._target_states.index_select(0, self._slots(spans)))
        embeddings = self._embedding(block.next_token_ids)
        if block.images:
            embeddings = self.fuse_embeddings(embeddings, block.images)
        # For each position, the index of its next token's embedding. Module d reads the d-th after.
        owners = np.repeat(range(len(spans)), [span.length for span in spans])
        following = indices(np.arange(len(owners)) + owners * (num_modules - 1))

        # The sequences that want the most drafts come first, so each module drafts for a prefix.
        order = sorted(range(len(spans)), key=lambda i: -block.num_proposals[i])
        offsets = list(accumulate((span.length for span in spans), initial=0))
        newest = indices([offsets[i] + block.num_redone[i] + block.num_valid[i] - 1 for i in order])
        params = SamplingTensors.of([block.sampling[i] for i in order], self._device_config)
        drafts = newest.new_zeros(num_modules, len(spans))
        for depth, run in enumerate(self._runners):
            access = CacheAccess(self._kv_of[depth], spans)
            hidden = self._chain_norm(run([access], hidden, embeddings[following + depth])[0])
            if count := sum(wanted > depth for wanted in block.num_proposals):
                logits = self.head.logits(hidden[newest[:count]])
                own = SamplingTensors(*(tensor[:count] for tensor in params))
                drafted = self._backend.sample_drafts(logits, self._vocabulary, own, depth)
                drafts[depth, :count] = drafted
                if depth + 1 < num_modules:
                    places = following[newest[:count]] + depth + 1
                    embeddings.index_copy_(0, places, self._embedding(drafted))
        if not any(block.num_proposals):
            return [[] for _ in spans]
        by_span = dict(zip(order, drafts.T.tolist(), strict=True))  # the only wait for the GPU
        return [by_span[i][:count] for i, count in enumerate(block.num_proposals)]

    def _slots(self, spans: Sequence[Span]) -> Tensor:
        return self._device_config.indices(list_slots(spans, self._page_size))
