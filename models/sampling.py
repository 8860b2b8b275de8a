"""Samples tokens so that a seed gives one text, whatever the batch, the stages or the drafter.

A sample is the argmax of the logits plus Gumbel noise, and the noise is a hash of the seed, the
position and the token id. No generator has a state, so verifying a draft is sampling at it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5


class SamplingMetadata(NamedTuple):
    """How to sample from one sequence's consecutive rows of logits."""

    positions: range  # of the tokens being sampled
    temperature: float
    top_p: float
    top_k: int
    seed: int
    min_p: float = 0.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def has_filters(self) -> bool:
        return not self.is_greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def min_p_margin(self) -> float:
        """How far `min_p` lets a logit be below the best, after the temperature is applied."""
        return -math.log(self.min_p) if self.min_p else math.inf


def sample(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
    """A token for each position of each sequence. `logits` has their rows in that order."""
    blocks = logits.float().split_with_sizes([len(params.positions) for params in metadata])
    scores = (_scores(block, params) for block, params in zip(blocks, metadata, strict=True))
    return [block.max(-1).indices.tolist() for block in scores]


def accept(drafts: Sequence[int], sampled: list[int]) -> list[int]:
    """The sampled tokens, up to and including the first that differs from its draft."""
    misses = (index for index, draft in enumerate(drafts) if draft != sampled[index])
    return sampled[: next(misses, len(drafts)) + 1]


def filter_logits(logits: Tensor, params: SamplingMetadata) -> Tensor:
    """Divide by the temperature, and mask the tokens that `top_k`, `top_p` or `min_p` rule out."""
    logits = logits / params.temperature
    if 0 < params.top_k < logits.shape[-1]:
        logits = _mask_below(logits, logits.topk(params.top_k).values[:, -1:])
    if params.top_p < 1:
        logits = _mask_below(logits, _top_p_threshold(logits, params.top_p))
    if params.min_p:
        logits = _mask_below(logits, logits.amax(-1, keepdim=True) - params.min_p_margin)
    return logits


def _scores(logits: Tensor, params: SamplingMetadata) -> Tensor:
    if params.is_greedy:
        return logits
    return filter_logits(logits, params) + _gumbel_noise(params, logits.shape[-1], logits.device)


def _mask_below(logits: Tensor, threshold: Tensor) -> Tensor:
    return logits.masked_fill(logits < threshold, -torch.inf)


def _top_p_threshold(logits: Tensor, top_p: float) -> Tensor:
    """The lowest logit in the smallest set of tokens whose probability reaches `top_p`."""
    probabilities = logits.softmax(-1)
    # Tokens below this share cannot add up to 1 - top_p, so they need no sorting.
    negligible = (1 - top_p) / logits.shape[-1]
    num_candidates = max(1, int((probabilities >= negligible).sum(-1).max()))
    best = logits.topk(num_candidates)
    mass = probabilities.gather(-1, best.indices).cumsum(-1)
    last = (mass < top_p).sum(-1, keepdim=True).clamp(max=num_candidates - 1)
    return best.values.gather(-1, last)


def _gumbel_noise(params: SamplingMetadata, vocab_size: int, device: torch.device) -> Tensor:
    positions = torch.arange(params.positions.start, params.positions.stop, device=device)
    seed = torch.tensor(signed(params.seed), device=device)
    streams = _split_mix(_split_mix(seed, 0), positions)
    bits = _split_mix(streams[:, None], torch.arange(vocab_size, device=device))
    # A rare token wins only with a tiny uniform. Floats are finest near zero, so it keeps its odds.
    uniform = (_shift(bits, 1).float() * 2.0**-63).clamp_(2.0**-64, 1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _split_mix(state: Tensor, counter: Tensor | int) -> Tensor:
    """Output number `counter` of the SplitMix64 generator, in wrapping int64 arithmetic."""
    bits = state + (counter + 1) * signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift(bits, 30)) * signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift(bits, 27)) * signed(0x94D049BB133111EB)
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, count: int) -> Tensor:
    """A logical right shift; torch's own extends the sign."""
    return (bits >> count) & ((1 << (64 - count)) - 1)


def signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
