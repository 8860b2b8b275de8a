"""Samples tokens so that a seed gives one text, whatever the batch, the stages or the drafter.

A sample is the argmax of the logits plus Gumbel noise, and the noise is a hash of the seed, the
position and the token id. No generator has a state, so verifying a draft is sampling at it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from eyrie.models.device import DeviceConfig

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


class SamplingTensors(NamedTuple):
    """`SamplingMetadata` with a row for each position, for kernels and CUDA graphs."""

    integers: Tensor  # [rows, 3]: the seed, the position and top_k
    floats: Tensor  # [rows, 3]: the temperature, which is 0 if greedy; top_p; and min_p's margin

    @classmethod
    def of(cls, metadata: Sequence[SamplingMetadata], device_config: DeviceConfig) -> Self:
        rows = [(params, position) for params in metadata for position in params.positions]
        integers = [(signed(params.seed), position, params.top_k) for params, position in rows]
        floats = [(0 if p.is_greedy else p.temperature, p.top_p, p.min_p_margin) for p, _ in rows]
        return cls(
            device_config.indices(integers),
            device_config.send(torch.tensor(floats, dtype=torch.float32)),
        )


def sample(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
    """A token for each position of each sequence. `logits` has their rows in that order."""
    blocks = logits.float().split_with_sizes([len(params.positions) for params in metadata])
    scores = (_scores(block, params) for block, params in zip(blocks, metadata, strict=True))
    return [block.max(-1).indices.tolist() for block in scores]


def sample_drafts(
    logits: Tensor, vocabulary: Tensor, params: SamplingTensors, position_offset: int
) -> Tensor:
    """A draft for each row of a drafter's logits, whose token ids are `vocabulary`.

    The drafter adds the noise that the target will add at that position. So the two choose the
    same token more often than if the drafter took its most likely one.
    """
    logits, temperatures = logits.float(), params.floats[:, :1]
    seeds, positions, _ = params.integers.unbind(1)
    noise = _gumbel_noise(seeds, positions + position_offset, vocabulary)
    kept = _mask_below(logits, lowest_kept(logits, params))
    return vocabulary[torch.where(temperatures > 0, kept / temperatures + noise, logits).argmax(1)]


def lowest_kept(logits: Tensor, params: SamplingTensors) -> Tensor:
    """The lowest logit [rows, 1] that `top_k`, then `top_p` and then `min_p` keep.

    It never waits for the GPU.
    """
    logits, top_k, vocab_size = logits.float(), params.integers[:, 2:], logits.shape[1]
    temperatures, top_p, margins = params.floats.split(1, 1)
    temperatures, ranked = temperatures.clamp(min=_GREEDY_BELOW), logits.topk(vocab_size).values

    def at_rank(rank: Tensor) -> Tensor:
        found = ranked.gather(1, rank.clamp(0, vocab_size - 1))
        return found.masked_fill((rank < 0) | (rank >= vocab_size), -torch.inf)

    best, kth = ranked[:, :1], at_rank(top_k - 1)
    weights, all_weights = (
        ((_mask_below(x, kth) - best) / temperatures).exp() for x in (ranked, logits)
    )
    num_short = (weights.cumsum(1) < top_p * all_weights.sum(1, keepdim=True)).sum(1, keepdim=True)
    # Rounding could make a sum reach 1 early, and a top_p of 1 must cut nothing.
    nucleus = at_rank(num_short).masked_fill(top_p >= 1, -torch.inf)
    return kth.maximum(nucleus).maximum(best - margins * temperatures)


def accept(drafts: Sequence[int], sampled: list[int]) -> list[int]:
    """The sampled tokens, up to and including the first that differs from its draft."""
    misses = (index for index, draft in enumerate(drafts) if draft != sampled[index])
    return sampled[: next(misses, len(drafts)) + 1]


def _filter_logits(logits: Tensor, params: SamplingMetadata) -> Tensor:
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
    seed = torch.tensor(signed(params.seed), device=logits.device)
    positions = torch.arange(params.positions.start, params.positions.stop, device=logits.device)
    token_ids = torch.arange(logits.shape[-1], device=logits.device)
    return _filter_logits(logits, params) + _gumbel_noise(seed, positions, token_ids)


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


def _gumbel_noise(seeds: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    streams = _split_mix(_split_mix(seeds, 0), positions)
    bits = _split_mix(streams[:, None], token_ids)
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
