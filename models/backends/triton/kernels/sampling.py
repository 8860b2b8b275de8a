"""`sampling.sample` for a whole batch at once, with the same noise and one wait for the GPU."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.backends.triton.kernels.filters import lowest_kept
from eyrie.models.device import DeviceConfig
from eyrie.models.sampling import SamplingMetadata, SamplingTensors

_BLOCK = 2048


def sample(
    logits: Tensor, metadata: Sequence[SamplingMetadata], device_config: DeviceConfig
) -> list[list[int]]:
    params = SamplingTensors.of(metadata, device_config)
    min_logits = lowest_kept(logits, params) if any(m.has_filters for m in metadata) else None
    sampled = iter(_choose(logits, None, params, min_logits, 0).tolist())
    return [[next(sampled) for _ in each.positions] for each in metadata]


def sample_drafts(
    logits: Tensor, vocabulary: Tensor, params: SamplingTensors, position_offset: int
) -> Tensor:
    min_logits = lowest_kept(logits, params)
    return vocabulary[_choose(logits, vocabulary, params, min_logits, position_offset)]


def _choose(
    logits: Tensor,
    vocabulary: Tensor | None,
    params: SamplingTensors,
    min_logits: Tensor | None,
    position_offset: int,
) -> Tensor:
    """The index of each row's winner."""
    count, vocab_size = logits.shape
    scores = params.floats.new_empty(count, triton.cdiv(vocab_size, _BLOCK))
    winners = torch.empty_like(scores, dtype=torch.int32)
    _best_of_each_block[tuple(scores.shape)](
        logits.contiguous(),
        vocabulary,
        *params,
        min_logits,
        position_offset,
        scores,
        winners,
        VOCAB=vocab_size,
        BLOCK=_BLOCK,
    )
    return winners.gather(1, scores.argmax(1, keepdim=True)).flatten()


@triton.jit(do_not_specialize=["position_offset"])
def _best_of_each_block(
    logits,
    vocabulary,
    integers,
    floats,
    min_logits,
    position_offset,
    scores,
    winners,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf")).to(tl.float32)
    if min_logits is not None:
        score = tl.where(score < tl.load(min_logits + row), -float("inf"), score)
    temperature = tl.load(floats + 3 * row)
    if temperature > 0:
        seed = tl.load(integers + 3 * row).to(tl.uint64, bitcast=True)
        position = tl.load(integers + 3 * row + 1) + position_offset
        stream = _split_mix(_split_mix(seed, position * 0), position)
        token_id = token if vocabulary is None else tl.load(vocabulary + token, token < VOCAB, 0)
        score = score / temperature + _gumbel(_split_mix(stream, token_id))
    best, winner = tl.max(score, 0, return_indices=True)
    place = row * tl.num_programs(1) + block
    tl.store(scores + place, best)
    tl.store(winners + place, tl.minimum(block * BLOCK + winner, VOCAB - 1))  # even among NaNs


@triton.jit
def _split_mix(state, counter):
    bits = state + (counter + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _gumbel(bits):
    uniform = (bits >> 1).to(tl.float32) * 2.0**-63
    uniform = tl.minimum(tl.maximum(uniform, 2.0**-64), 1 - 2.0**-24)
    # -log(1 - u), by its series where the difference would round u away. Triton has no log1p.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 2.0**-5, series, -tl.log(1 - uniform)))
