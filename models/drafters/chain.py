"""Drafts one token after another, each from the state that gave the last: all the EAGLEs' loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from eyrie.models.backends.reference.rope import Rotary
from eyrie.models.backends.runner import make_runner
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.kv_cache import AttentionMetadata, PagedKV, Span
from eyrie.models.layers.decoder_layer import DecoderLayer, Embedding, Norm, RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.multimodal import SupportsMultiModalEmbeddings
from eyrie.models.spec import DecoderSpec

TARGET_NORM = "target_norm"  # the name under which the target's final norm is lent


def target_ids(d2t: Tensor) -> Tensor:
    """d2t holds offsets: draft token j is target token j + d2t[j]."""
    return d2t.long() + torch.arange(len(d2t), device=d2t.device)


class Network(Protocol):
    """A kind of drafter's arithmetic, apart from attention."""

    @property
    def layers(self) -> Sequence[DecoderLayer]: ...

    def features(self, aux_hidden_states: Tensor) -> Tensor: ...

    def enter(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's normed input, and its skip path."""

    def leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Logits over the draft vocabulary, and the features for the next step."""


@dataclass(frozen=True, kw_only=True)
class ChainSpec:
    decoder: DecoderSpec
    aux_layer_ids: tuple[int, ...]
    target_size: int
    draft_vocab_size: int
    fc_bias: bool = False
    # If set, the one tap is the target's last boundary, and is read through its final norm.
    target_norm_eps: float | None = None

    # Whether a sliding window stays put while a chain grows, as it does in unrolled training.
    holds_window: ClassVar[bool] = False

    def network(self, weights: Weights) -> Network:
        raise NotImplementedError

    def target_norm(self, weights: Weights) -> Norm:
        assert self.target_norm_eps is not None
        return RMSNorm(weights, TARGET_NORM, self.target_size, self.target_norm_eps)


class EagleDrafter:
    """Drafts greedily. It embeds an image's placeholder id, so it declares no image support."""

    def __init__(self, weights: Weights, spec: ChainSpec, num_pages: int, page_size: int) -> None:
        self._spec, self._device_config = spec, weights.device_config
        self.network = spec.network(weights)
        self._embedding = Embedding(weights, "embed_tokens", spec.decoder)
        offsets = weights.stored("d2t", spec.draft_vocab_size)
        self._target_ids = self._device_config.indices(target_ids(offsets))
        layers = range(spec.decoder.num_layers)
        self._rotary = Rotary(spec.decoder, layers, self._device_config)
        self._use(PagedKV(spec.decoder, layers, num_pages, page_size, self._device_config))

    def resize_kv(self, num_pages: int) -> None:
        self._use(self._kv.resized(num_pages))

    def propose(self, block: DraftBlock) -> list[list[int]]:
        unfinished = self._catch_up([block.spans], block.aux_hidden_states, self.embed(block))
        offsets = list(accumulate([0, *(span.length for span in block.spans)]))
        order, drafted = [], []
        for count in sorted(set(block.num_proposals) - {0}):  # only an answer's end wants fewer
            chosen = [i for i, wanted in enumerate(block.num_proposals) if wanted == count]
            newest = self._device_config.indices(
                [offsets[i] + block.num_valid[i] - 1 for i in chosen]
            )
            passes = [[self._guess_span(block, i, n) for i in chosen] for n in range(1, count)]
            (drafts,) = self._chain(passes, *(part[newest] for part in unfinished))
            order += chosen
            drafted.append(drafts.flatten())
        token_ids = iter(torch.cat(drafted).tolist() if drafted else ())  # the one wait for a card
        proposals = {i: list(islice(token_ids, block.num_proposals[i])) for i in order}
        return [proposals.get(i, []) for i in range(len(block.spans))]

    def embed(self, block: DraftBlock) -> Tensor:
        return self._embedding(block.next_token_ids)

    def _use(self, kv: PagedKV) -> None:
        self._kv = kv
        self._catch_up = make_runner(self._catch_up_step, kv)
        self._chain = make_runner(self._chain_step, kv)

    def _catch_up_step(
        self, packings: Sequence[AttentionMetadata], aux_hidden_states: Tensor, embeddings: Tensor
    ) -> list[Tensor]:
        """The target's real features replace the KV of earlier guesses.

        Rows after a rejection ride along: they are written again before anything attends to them.
        """
        return [*self._attend(packings[0], self.network.features(aux_hidden_states), embeddings)]

    def _chain_step(
        self, packings: Sequence[AttentionMetadata], attended: Tensor, hidden: Tensor
    ) -> list[Tensor]:
        """One draft from each row, and one more for each packing."""
        drafts = []
        for packing in [*packings, None]:
            logits, features = self.network.leave(self.network.layers[-1].finish(attended, hidden))
            drafts.append(self._target_ids[logits.max(-1).indices])
            if packing:
                attended, hidden = self._attend(packing, features, self._embedding(drafts[-1]))
        return [torch.stack(drafts, 1)]

    def _attend(
        self, packing: AttentionMetadata, features: Tensor, embeddings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Stops short of the last layer's `finish`, which only a row that drafts has use for."""
        rotations = self._rotary(packing.positions)
        normed, hidden = self.network.enter(features, embeddings)
        layers = self.network.layers
        attended = packing.attend(0, layers[0].project(normed, rotations[0]))
        for number, (before, layer) in enumerate(pairwise(layers), 1):
            hidden = before.finish(attended, hidden)
            heads = layer.project(layer.input_norm(hidden), rotations[number])
            attended = packing.attend(number, heads)
        return attended, hidden

    def _guess_span(self, block: DraftBlock, index: int, num_drafted: int) -> Span:
        span = block.spans[index]
        start = span.start + block.num_valid[index] + num_drafted - 1
        lag = num_drafted if self._spec.holds_window else 0
        return span._replace(start=start, length=1, window_lag=lag)


class MultimodalEagleDrafter(EagleDrafter, SupportsMultiModalEmbeddings):
    """One that was trained on the encoder's rows, in place of the placeholder's embedding."""

    def embed(self, block: DraftBlock) -> Tensor:
        text = super().embed(block)
        return self.fuse_embeddings(text, block.images) if block.images else text
