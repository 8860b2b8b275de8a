"""Eagle-3: a small decoder that continues the target's hidden states a few tokens ahead."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from eyrie.models.attention import PagedKV, Span
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.layers import DecoderLayer, Embedding, RMSNorm, Rotary
from eyrie.models.spec import DecoderSpec
from eyrie.models.weights import Weights


@dataclass(frozen=True)
class Eagle3Spec:
    decoder: DecoderSpec
    boundaries: tuple[int, ...]
    target_width: int
    draft_vocab_size: int
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # one norm for each tap
    norm_before_residual: bool = False  # the skip path starts from the normed feature
    norm_output: bool = False  # the next step is fed the normed state


class Eagle3Network:
    """The arithmetic that serving and training share. Each attends in its own way."""

    def __init__(self, weights: Weights, spec: Eagle3Spec) -> None:
        self._spec = spec
        decoder, num_taps = spec.decoder, len(spec.boundaries)
        width, eps, taps_width = decoder.width, decoder.norm_eps, num_taps * spec.target_width
        self._tap_norms: list[RMSNorm] = []
        if spec.norm_before_fc:
            self._tap_norms = [RMSNorm(weights, "input_norm", taps_width, eps)]
        elif spec.fc_norm:
            self._tap_norms = [
                RMSNorm(weights, f"fc_norm.{tap}", spec.target_width, eps)
                for tap in range(num_taps)
            ]
        self._fc = weights.linear(taps_width, {"fc": width})
        self._feature_norm = RMSNorm(weights, "layers.0.hidden_norm", width, eps)
        self.layers = [
            DecoderLayer(weights.under(f"layers.{n}"), decoder, 2 * width if n == 0 else width)
            for n in range(decoder.num_layers)
        ]
        self.rotary = Rotary(decoder, weights.placement)
        self._norm = RMSNorm(weights, "norm", width, eps)
        self._head = weights.linear(width, {"lm_head": spec.draft_vocab_size})

    def features(self, taps: Tensor) -> Tensor:
        if self._tap_norms:
            parts = zip(self._tap_norms, taps.chunk(len(self._tap_norms), -1), strict=True)
            taps = torch.cat([norm(part) for norm, part in parts], -1)
        return self._fc(taps)

    def enter(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's normed input, and its skip path."""
        normed = self._feature_norm(features)
        joined = torch.cat([self.layers[0].input_norm(embeddings), normed], -1)
        return joined, normed if self._spec.norm_before_residual else features

    def leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Logits over the draft vocabulary, and the features for the next step."""
        normed = self._norm(hidden)
        return self._head(normed), normed if self._spec.norm_output else hidden


class Eagle3Drafter:
    """Drafts greedily. It embeds an image's placeholder id, so it declares no image support."""

    def __init__(self, weights: Weights, spec: Eagle3Spec, num_pages: int, page_size: int) -> None:
        self._placement = weights.placement
        self.network = Eagle3Network(weights, spec)
        self._embedding = Embedding(weights, "embed_tokens", spec.decoder)
        offsets = self._placement.indices(weights.stored("d2t", spec.draft_vocab_size))
        self._target_ids = offsets + self._placement.indices(range(spec.draft_vocab_size))
        layers = range(spec.decoder.num_layers)
        self._kv = PagedKV(spec.decoder, layers, num_pages, page_size, self._placement)

    def propose(self, block: DraftBlock) -> list[list[int]]:
        # Catch up with the target's real features, which replace the KV of earlier guesses.
        # Rows after a rejection ride along: they are written again before anything attends to them.
        hidden = self._run(self.network.features(block.taps), self.embed(block), list(block.spans))

        offsets = list(accumulate([0, *(span.length for span in block.spans)]))
        proposals: list[list[int]] = [[] for _ in block.spans]
        active = [i for i, count in enumerate(block.num_proposals) if count > 0]
        if active:
            hidden = hidden[[offsets[i] + block.num_valid[i] - 1 for i in active]]
        while active:
            logits, features = self.network.leave(hidden)
            token_ids = self._target_ids[logits.max(-1).indices]
            for i, token_id in zip(active, token_ids.tolist(), strict=True):
                proposals[i].append(token_id)
            going = [n for n, i in enumerate(active) if len(proposals[i]) < block.num_proposals[i]]
            if active := [active[n] for n in going]:
                spans = [_guess_span(block, i, len(proposals[i])) for i in active]
                hidden = self._run(features[going], self._embedding(token_ids[going]), spans)
        return proposals

    def embed(self, block: DraftBlock) -> Tensor:
        return self._embedding(block.next_token_ids)

    def _run(self, features: Tensor, embeddings: Tensor, spans: list[Span]) -> Tensor:
        packing = self._kv.pack(spans)
        rotation = self.network.rotary(packing.positions)
        joined, hidden = self.network.enter(features, embeddings)
        for number, layer in enumerate(self.network.layers):
            normed = joined if number == 0 else layer.input_norm(hidden)
            attended = self._kv.attend(number, packing, *layer.project(normed, rotation))
            hidden = layer.finish(attended, hidden)
        return hidden


def _guess_span(block: DraftBlock, index: int, num_drafted: int) -> Span:
    span = block.spans[index]
    return Span(span.start + block.num_valid[index] + num_drafted - 1, 1, span.pages)
