"""The drafting loop of EAGLE and Eagle-3: one token after another, each from the last's state."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from eyrie.models.attention import AttentionMetadata, CacheAccess, ForwardContext, Span
from eyrie.models.backends.interface import DenseDrafter, DenseLayer, FusedDrafter
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.drafters.spec import DrafterSpec
from eyrie.models.kv_layout import KVLayout
from eyrie.models.layers.decoder_layer import DecoderLayer
from eyrie.models.layers.embedding import Embedding
from eyrie.models.layers.norm import Norm, RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.multimodal import ImageEmbeddings, SupportsMultiModalEmbeddings
from eyrie.models.sampling import SamplingTensors

TARGET_NORM = "target_norm"  # the name under which a drafter borrows the target's final norm
MAX_ADAPTIVE_DRAFTS = 7  # unless the drafter's config asks for more


def target_ids(d2t: Tensor) -> Tensor:
    """d2t holds offsets: draft token j is target token j + d2t[j]."""
    return d2t.long() + torch.arange(len(d2t), device=d2t.device)


class DraftNetwork(Protocol):
    """What differs between kinds of drafter: the computation before and after the layers."""

    @property
    def layers(self) -> Sequence[DecoderLayer]: ...

    def features(self, aux_hidden_states: Tensor) -> Tensor: ...

    def first_layer_inputs(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's normed input, and its residual."""

    def logits_and_features(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits over the draft vocabulary, and the features for the next step."""

    def as_dense(self, layers: Sequence[DenseLayer]) -> DenseDrafter | None:
        """The network's parts for `Backend.fuse_drafter`, or None if it has other parts too."""


@dataclass(frozen=True, kw_only=True)
class ChainSpec(DrafterSpec):
    fc_bias: bool = False
    # If set, the drafter reads only the target's last hidden states, through its final norm.
    target_norm_eps: float | None = None

    # Whether the sliding window stays in place while drafting, as it does in unrolled training.
    holds_window: ClassVar[bool] = False

    def network(self, weights: Weights) -> DraftNetwork:
        raise NotImplementedError

    def target_norm(self, weights: Weights) -> Norm:
        assert self.target_norm_eps is not None
        return RMSNorm(weights, TARGET_NORM, self.target_size, self.target_norm_eps)


class EagleDrafter:
    """It embeds an image's placeholder token, and takes no image embeddings."""

    def __init__(self, weights: Weights, spec: ChainSpec, num_pages: int, page_size: int) -> None:
        self._spec, self._device_config = spec, weights.device_config
        self.network = spec.network(weights)
        self._embedding = Embedding(weights, "embed_tokens", spec.decoder)
        offsets = weights.stored("d2t", spec.draft_vocab_size)
        self._target_ids = self._device_config.indices(target_ids(offsets))
        self._backend, self._page_size = weights.backend, page_size
        self.resize_kv(num_pages)

    def resize_kv(self, num_pages: int) -> None:
        decoder = self._spec.decoder
        (self._kv,) = KVLayout.single(decoder.caches).allocate(
            range(decoder.num_layers), num_pages, self._page_size, self._device_config
        )
        self._extend = self._backend.make_runner(self._extend_forward)
        self._draft = self._backend.make_runner(self._draft_forward)
        self._fused = self._fuse()
        self.draft_chain = self._fused.chain if self._fused else self._draft_one_by_one

    def close(self) -> None:
        """Let its memory be freed at once. Its runners refer back to it, which makes a cycle."""
        del self._kv, self._fused, self._extend, self._draft, self.draft_chain

    def propose(self, block: DraftBlock) -> list[list[int]]:
        attended, hidden = self.extend(
            block.spans, block.aux_hidden_states, block.next_token_ids, block.images
        )
        offsets = list(accumulate([0, *(span.length for span in block.spans)]))
        order, drafted = [], []
        # The counts differ only at a completion's end.
        for count in sorted(set(block.num_proposals) - {0}):
            chosen = [i for i, wanted in enumerate(block.num_proposals) if wanted == count]
            newest = self._device_config.indices(
                [offsets[i] + block.num_valid[i] - 1 for i in chosen]
            )
            spans = [self._first_draft_span(block, i) for i in chosen]
            params = SamplingTensors.of([block.sampling[i] for i in chosen], self._device_config)
            drafts = self.draft_chain(spans, count, attended[newest], hidden[newest], params)
            order += chosen
            drafted.append(drafts.flatten())
        # The step's only wait for the GPU.
        token_ids = iter(torch.cat(drafted).tolist() if drafted else ())
        proposals = {i: list(islice(token_ids, block.num_proposals[i])) for i in order}
        return [proposals.get(i, []) for i in range(len(block.spans))]

    def extend(
        self,
        spans: Sequence[Span],
        aux_hidden_states: Tensor,
        next_token_ids: Tensor,
        images: ImageEmbeddings | None = None,
    ) -> Sequence[Tensor]:
        """Write these positions' KV, and return their `attended` and `hidden` for drafting."""
        if self._fused and not images:
            features = self.network.features(aux_hidden_states)
            return self._fused.extend(spans, features, next_token_ids)
        embeddings = self._embed(next_token_ids, images)
        return self._extend([CacheAccess(self._kv, spans)], aux_hidden_states, embeddings)

    def _embed(self, token_ids: Tensor, images: ImageEmbeddings | None) -> Tensor:
        return self._embedding(token_ids)

    def _extend_forward(
        self,
        all_metadata: Sequence[AttentionMetadata],
        aux_hidden_states: Tensor,
        embeddings: Tensor,
    ) -> list[Tensor]:
        """Write the KV for the target's hidden states, in place of that of the earlier drafts.

        Positions after a rejection are computed too, but are written again before any token reads
        them.
        """
        return [
            *self._attend(all_metadata[0], self.network.features(aux_hidden_states), embeddings)
        ]

    def _fuse(self) -> FusedDrafter | None:
        layers = [dense for layer in self.network.layers if (dense := layer.as_dense())]
        if len(layers) < len(self.network.layers) or len({layer.rope for layer in layers}) > 1:
            return None
        if (dense_drafter := self.network.as_dense(layers)) is None:
            return None
        dense_drafter = dense_drafter._replace(holds_window=self._spec.holds_window)
        tables = self._embedding.table, self._target_ids
        return self._backend.fuse_drafter(dense_drafter, *tables, self._kv)

    def _draft_one_by_one(
        self,
        spans: Sequence[Span],
        num_drafts: int,
        attended: Tensor,
        hidden: Tensor,
        params: SamplingTensors,
    ) -> Tensor:
        accesses = [CacheAccess(self._kv, spans, num_drafts - 1)] if num_drafts > 1 else []
        return self._draft(accesses, attended, hidden, *params)[0]

    def _draft_forward(
        self,
        all_metadata: Sequence[AttentionMetadata],
        attended: Tensor,
        hidden: Tensor,
        *sampling: Tensor,
    ) -> list[Tensor]:
        """Draft one token for each sequence, and one more for each entry of `all_metadata`."""
        drafts, params = [], SamplingTensors(*sampling)
        for number, metadata in enumerate([*all_metadata, None]):
            finished = self.network.layers[-1].finish(attended, hidden)
            logits, features = self.network.logits_and_features(finished)
            drafts.append(self._backend.sample_drafts(logits, self._target_ids, params, number))
            if metadata:
                attended, hidden = self._attend(metadata, features, self._embedding(drafts[-1]))
        return [torch.stack(drafts, 1)]

    def _attend(
        self, metadata: AttentionMetadata, features: Tensor, embeddings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Stops before the last layer's `finish`, which only the positions that draft need."""
        context, layers = ForwardContext(metadata), self.network.layers
        normed, hidden = self.network.first_layer_inputs(features, embeddings)
        attended = layers[0].mixer.mix(normed, context)
        for before, layer in pairwise(layers):
            hidden = before.finish(attended, hidden)
            attended = layer.mixer.mix(layer.input_norm(hidden), context)
        return attended, hidden

    def _first_draft_span(self, block: DraftBlock, index: int) -> Span:
        span = block.spans[index]
        start = span.start + block.num_valid[index]
        return span._replace(start=start, length=1, window_lag=int(self._spec.holds_window))


class MultimodalEagleDrafter(EagleDrafter, SupportsMultiModalEmbeddings):
    """A drafter that was trained on image embeddings, in place of the placeholder token's."""

    def _embed(self, token_ids: Tensor, images: ImageEmbeddings | None) -> Tensor:
        text = self._embedding(token_ids)
        return self.fuse_embeddings(text, images) if images else text
