"""`sampling.lowest_kept` without sorting: each row's threshold is found by bisection.

A program reads its row once for each pivot. The bounds then move to the logits next to the pivot,
so the search ends, exactly, once the interval is as narrow as the gap beside the threshold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.sampling import SamplingTensors

_MAX_BLOCK = 8192
_FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)


def lowest_kept(logits: Tensor, params: SamplingTensors) -> Tensor:
    """[rows, 1]. A greedy row is not read, so a CUDA graph can hold this for any batch."""
    count, vocab_size = logits.shape
    thresholds = params.floats.new_empty(count, 1)
    block = min(triton.next_power_of_2(vocab_size), _MAX_BLOCK)
    _lowest_kept[(count,)](
        logits.contiguous(), *params, thresholds, VOCAB=vocab_size, BLOCK=block, num_warps=16
    )
    return thresholds


@triton.jit
def _lowest_kept(logits, integers, floats, thresholds, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    own, temperature = logits + row * VOCAB, tl.load(floats + 3 * row)
    lowest = tl.full([], -_FLOAT_MAX, tl.float32)
    if temperature > 0:
        top_k, top_p = tl.load(integers + 3 * row + 2), tl.load(floats + 3 * row + 1)
        best = _partition(own, float("inf"), None, None, VOCAB, BLOCK)[2]
        if (top_k > 0) & (top_k < VOCAB):
            lowest = _bisect(own, lowest, best, top_k.to(tl.float32), None, VOCAB, BLOCK)
        if top_p < 1:
            total = _partition(own, lowest, best, temperature, VOCAB, BLOCK)[0]
            lowest = _bisect(own, lowest, best, top_p * total, temperature, VOCAB, BLOCK)
        lowest = tl.maximum(lowest, best - tl.load(floats + 3 * row + 2) * temperature)
    tl.store(thresholds + row, lowest)


@triton.jit
def _bisect(logits, low, best, goal, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest logit that, with those above it, weighs `goal`. If none does, `low`."""
    high = best
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where(middle > low, middle, high)  # no float lies between two neighbours
        weight, above, below = _partition(logits, pivot, best, temperature, VOCAB, BLOCK)
        low = tl.where(weight >= goal, above, low)
        high = tl.where(weight >= goal, high, below)
    return low


@triton.jit
def _partition(logits, pivot, best, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the logits from `pivot` up, the lowest of them, and the highest of the rest.

    A logit weighs its probability over that of the `best`, or 1 if there is no `temperature`.
    """
    weights = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], -float("inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < VOCAB, -float("inf")).to(tl.float32)
        logit = tl.where(logit > _FLOAT_MAX, _FLOAT_MAX, logit)  # infinity cannot be halved
        weight = 1.0 if temperature is None else tl.exp((logit - best) / temperature)
        weights += tl.where(logit >= pivot, weight, 0.0)
        above = tl.where(logit >= pivot, tl.minimum(above, logit), above)
        below = tl.where(logit < pivot, tl.maximum(below, logit), below)
    return tl.sum(weights), tl.min(above), tl.max(below)
