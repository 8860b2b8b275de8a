"""Gemma 4's assistant: a few layers with only queries, which attend to the target's own KV.

They read the target's last sliding layer and last full layer that store KV. The drafter is sent the
inputs of those two as auxiliary hidden states, and computes the same keys and values again. So it
needs none of a stage's memory, and may run anywhere. Drafts add no KV: all those of one step have
the position of the newest token, and see the tokens before it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from huggingface_hub import constants
from torch import Tensor

from eyrie.models.attention import QKV, AttentionMetadata, CacheAccess, ForwardContext, Span
from eyrie.models.backends.interface import Backend, Linear
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.errors import CheckpointError, first_line
from eyrie.models.families import gemma4
from eyrie.models.families.gemma4_layers import Gemma4AttentionSpec, HeadProjection
from eyrie.models.kv_cache import AttentionRange, KVCacheSpec
from eyrie.models.kv_layout import KVLayout
from eyrie.models.layers.decoder_layer import load_layer
from eyrie.models.layers.embedding import Embedding, Table
from eyrie.models.layers.norm import RMSNorm
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.configs import load_config
from eyrie.models.loading.linear_method import LinearMethod
from eyrie.models.loading.weights import Weights
from eyrie.models.quantization.config import QuantizationConfig
from eyrie.models.sampling import SamplingTensors
from eyrie.models.spec import DecoderSpec
from eyrie.models.target import Target

_HAS_PUBLISHED = re.compile(r"google/gemma-4-(E2B|E4B|26B-A4B|31B)-it", re.IGNORECASE)


def can_assist(target: Target) -> bool:
    return all(isinstance(layer.mixer, Gemma4AttentionSpec) for layer in target.spec.layers)


def published_for(target: Target) -> str | None:
    """The hub name of the assistant that Google trained for this target."""
    name, is_folder = target.checkpoint.name, isinstance(target.checkpoint.source, Path)
    return f"{name}-assistant" if _HAS_PUBLISHED.fullmatch(name) and not is_folder else None


def is_assistant(checkpoint: Checkpoint) -> bool:
    return checkpoint.read_config().get("model_type") == "gemma4_assistant"


class Clusters(NamedTuple):
    """The vocabulary in equal clusters, of which a draft is chosen from the `top_k` likeliest."""

    num_clusters: int
    top_k: int


@dataclass(frozen=True)
class AssistantPlan:
    """A `DrafterPlan`. The copies of the target's KV are numbered after the assistant's layers."""

    checkpoint: Checkpoint
    target: Target
    decoder: DecoderSpec
    copied_layers: tuple[int, ...]  # the target's, ascending
    clusters: Clusters | None
    quantization: QuantizationConfig | None
    attention_range = AttentionRange()
    lookahead, min_draft_slots, activation_size_per_token = 1, 0, 0
    reads_every_token = False
    num_speculative_tokens, max_draft_length = 4, 7

    @classmethod
    def read(cls, checkpoint: Checkpoint, target: Target) -> Self:
        try:
            if not is_assistant(checkpoint):
                raise CheckpointError("it is not an assistant, so leave out the method mtp")
            if not can_assist(target):
                raise CheckpointError("it is an assistant, which drafts only for Gemma 4")
            config, copied = load_config(checkpoint), _last_layers_with_kv(target.spec)
            first = config.text_config.num_hidden_layers
            sources = {kind: first + sorted(copied.values()).index(n) for kind, n in copied.items()}
            decoder = gemma4.describe_reading(config.text_config, sources)
            clusters = None
            if config.use_ordered_embeddings:
                clusters = Clusters(config.num_centroids, config.centroid_intermediate_top_k)
            self = cls(
                checkpoint,
                target,
                replace(decoder, names=replace(decoder.names, is_tied=config.tie_word_embeddings)),
                tuple(sorted(copied.values())),
                clusters,
                checkpoint.quantization(checkpoint.read_config()),
            )
            self._check_fit(config)
        except Exception as error:  # our own, and the many kinds that transformers raises
            raise CheckpointError(
                f"the drafter {checkpoint.name} does not fit {target.checkpoint.name}: "
                f"{first_line(error)}"
            ) from None
        tensors = checkpoint.tensors()
        if constants.HF_HUB_OFFLINE and any(tensors.peek(name).is_meta for name in tensors):
            raise CheckpointError(
                f"the weights of {checkpoint.name} are not downloaded, and HF_HUB_OFFLINE is set"
            )
        return self

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return *self.copied_layers, self.target.spec.num_layers

    @property
    def caches(self) -> list[KVCacheSpec]:
        readers = {cache.source: cache for cache in self.decoder.caches}
        copies = (readers[source]._replace(source=None) for source in sorted(filter(None, readers)))
        return [*self.decoder.caches, *copies]

    @property
    def kv_size_per_token(self) -> int:
        return sum(cache.size_per_token for cache in self.caches)

    def load(self, backend: Backend, num_pages: int, page_size: int) -> "AssistantDrafter":
        names, tensors = self.decoder.names, self.checkpoint.tensors()
        if names.is_tied:
            tensors.tie(f"{names.embeddings}.weight", f"{names.head}.weight")
        weights = Weights(tensors, backend, LinearMethod(self.quantization))
        return AssistantDrafter(self, weights, self.target.weights(backend), num_pages, page_size)

    def _check_fit(self, config: Any) -> None:
        target, vocab_size = self.target.spec, self.decoder.vocab_size
        copies = self.caches[self.decoder.num_layers :]
        originals = [target.caches[layer] for layer in self.copied_layers]
        comparisons = {
            "hidden size": (config.backbone_hidden_size, target.hidden_size),
            "vocabulary size": (vocab_size, target.vocab_size),
            "KV heads and head sizes": (
                [cache.heads[1:] for cache in copies],
                [cache.heads[1:] for cache in originals],
            ),
        }
        if mismatches := [
            f"it needs the {what} {wanted}, but the target has {actual}"
            for what, (wanted, actual) in comparisons.items()
            if wanted != actual
        ]:
            raise CheckpointError("; ".join(mismatches))
        if (own := self.clusters) and (
            not 0 < own.top_k <= own.num_clusters or vocab_size % own.num_clusters
        ):
            raise CheckpointError(
                f"it cannot choose {own.top_k} of {own.num_clusters} equal clusters "
                f"of {vocab_size} tokens"
            )


def _last_layers_with_kv(target: DecoderSpec) -> dict[str, int]:
    """For each type of layer."""
    return {
        gemma4.SLIDING if cache.attention_range.window else gemma4.FULL: number
        for number, cache in enumerate(target.caches)
        if cache.is_paged
    }


class AssistantDrafter:
    def __init__(
        self, plan: AssistantPlan, weights: Weights, target: Weights, num_pages: int, page_size: int
    ) -> None:
        decoder, spec = plan.decoder, plan.target.spec
        self._copiers = {
            number: KVCopier(target, spec, layer)
            for number, layer in enumerate(plan.copied_layers, decoder.num_layers)
        }
        self._embedding = Embedding(target, spec.names.embeddings, spec)
        self._target_norm = RMSNorm(target, spec.names.final_norm, spec.hidden_size, spec.norm_eps)
        size, body = decoder.hidden_size, weights.under(decoder.names.body)
        self._narrow = weights.linear(2 * spec.hidden_size, {"pre_projection": size})
        self._layers = [load_layer(body, decoder, number) for number in range(decoder.num_layers)]
        self._norm = RMSNorm(weights, decoder.names.final_norm, size, decoder.norm_eps)
        self._widen = weights.linear(size, {"post_projection": spec.hidden_size})
        self.head: Linear = (
            ClusteredHead(weights, decoder, plan.clusters)
            if plan.clusters
            else weights.linear(size, {decoder.names.head: decoder.vocab_size})
        )
        self._backend, self._device_config = weights.backend, weights.device_config
        self._vocabulary = self._device_config.indices(torch.arange(decoder.vocab_size))
        self._layout, self._page_size = KVLayout.single(plan.caches), page_size
        self._target_size = spec.hidden_size
        self.resize_kv(num_pages)

    def resize_kv(self, num_pages: int) -> None:
        layers = range(len(self._layout.caches))
        self._caches = self._layout.allocate(
            layers, num_pages, self._page_size, self._device_config
        )
        self._copy = self._backend.make_runner(self._copy_forward)
        self._draft = self._backend.make_runner(self._draft_forward)

    def propose(self, block: DraftBlock) -> list[list[int]]:
        *layer_inputs, states = block.aux_hidden_states.split(self._target_size, 1)
        self._copy(self._accesses(block.spans), *layer_inputs)
        chosen = [i for i, count in enumerate(block.num_proposals) if count]
        if not chosen:
            return [[] for _ in block.spans]
        offsets = list(accumulate((span.length for span in block.spans), initial=0))
        last = self._device_config.indices([offsets[i] + block.num_valid[i] - 1 for i in chosen])
        spans = [
            Span(block.spans[i].start + block.num_valid[i] - 1, 1, block.spans[i].pages)
            for i in chosen
        ]
        params = SamplingTensors.of([block.sampling[i] for i in chosen], self._device_config)
        token_ids, states, drafts = block.next_token_ids[last], self._target_norm(states[last]), []
        accesses = self._accesses(spans)
        for depth in range(max(block.num_proposals)):
            logits, states = self._draft(accesses, token_ids, states)
            token_ids = self._backend.sample_drafts(logits, self._vocabulary, params, depth)
            drafts.append(token_ids)
        # The step's only wait for the GPU.
        by_span = dict(zip(chosen, torch.stack(drafts, 1).tolist(), strict=True))
        return [by_span.get(i, [])[:count] for i, count in enumerate(block.num_proposals)]

    def _accesses(self, spans: Sequence[Span]) -> list[CacheAccess]:
        return [CacheAccess(kv, spans) for kv in self._caches]

    def _copy_forward(self, metadata: Sequence[AttentionMetadata], *inputs: Tensor) -> list[Tensor]:
        context = ForwardContext(*metadata)
        for (number, copier), hidden in zip(self._copiers.items(), inputs, strict=True):
            context.metadata[number].rope_and_store(number, copier(hidden, context))
        return []

    def _draft_forward(
        self, metadata: Sequence[AttentionMetadata], token_ids: Tensor, states: Tensor
    ) -> list[Tensor]:
        """Each span is the last token with KV. Its query is rotated as the newest token's."""
        context = ForwardContext(*metadata, position_offset=1)
        hidden = self._narrow(torch.cat([self._embedding(token_ids), states], 1))
        for layer in self._layers:
            hidden = layer(hidden, context)
        hidden = self._norm(hidden)
        return [self.head(hidden), self._widen(hidden)]


class KVCopier:
    """Computes the keys and values of one of the target's layers from that layer's input."""

    def __init__(self, weights: Weights, target: DecoderSpec, number: int) -> None:
        layer = weights.under(f"{target.names.body}.layers.{number}")
        spec = cast(Gemma4AttentionSpec, target.layers[number].mixer)
        self._norm = RMSNorm(layer, "input_layernorm", target.hidden_size, target.norm_eps)
        heads = spec.cache.heads._replace(num_heads=0)
        self._project = HeadProjection(layer.under("self_attn"), spec, target, heads)

    def __call__(self, hidden: Tensor, context: ForwardContext) -> QKV:
        return self._project(self._norm(hidden), context)


class ClusteredHead:
    """Reads only the rows of the likeliest clusters. Other tokens get minus infinity."""

    def __init__(self, weights: Weights, decoder: DecoderSpec, clusters: Clusters) -> None:
        size, self._vocab_size, self._top_k = (
            decoder.hidden_size,
            decoder.vocab_size,
            clusters.top_k,
        )
        self._rows = Table(weights, decoder.names.head, decoder.vocab_size, size)
        self._score = weights.router(size, "masked_embedding.centroids", clusters.num_clusters)
        ordering = weights.stored("masked_embedding.token_ordering", decoder.vocab_size)
        if not ordering.is_meta and not 0 <= ordering.min() <= ordering.max() < decoder.vocab_size:
            raise CheckpointError(
                f"its token_ordering reaches from {int(ordering.min())} to {int(ordering.max())}, "
                f"but the vocabulary has {decoder.vocab_size} tokens"
            )
        self._members = weights.device_config.indices(ordering).view(clusters.num_clusters, -1)

    def __call__(self, hidden: Tensor) -> Tensor:
        token_ids = self._members[self._score(hidden).topk(self._top_k).indices].flatten(1)
        rows = self._rows(token_ids.flatten()).unflatten(0, token_ids.shape)
        logits = hidden.new_full((len(hidden), self._vocab_size), -torch.inf)
        return logits.scatter_(1, token_ids, torch.bmm(rows, hidden[..., None])[..., 0])
