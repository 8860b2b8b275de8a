"""`sampling.sample` for a whole batch at once, with the same noise and one wait for the GPU."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.device import DeviceConfig
from eyrie.models.sampling import SamplingMetadata, signed

_BLOCK = 2048


def sample(
    logits: Tensor, metadata: Sequence[SamplingMetadata], device_config: DeviceConfig
) -> list[list[int]]:
    count, vocab_size = logits.shape
    row_params = [params for params in metadata for _ in params.positions]
    streams = device_config.indices([(signed(d.seed), at) for d in metadata for at in d.positions])
    temperatures = device_config.send(
        torch.tensor(
            [0.0 if params.is_greedy else float(params.temperature) for params in row_params]
        )
    )
    min_logits = None
    if filtered := [n for n, params in enumerate(row_params) if _needs_sort(params, vocab_size)]:
        where = device_config.indices(filtered)
        least = _min_logits(
            logits[where], [row_params[n] for n in filtered], temperatures[where], device_config
        )
        min_logits = torch.full_like(temperatures, -torch.inf).index_copy_(0, where, least)

    scores = temperatures.new_empty(count, triton.cdiv(vocab_size, _BLOCK))
    winners = torch.empty_like(scores, dtype=torch.int32)
    _best_of_each_block[tuple(scores.shape)](
        logits.contiguous(),
        streams,
        temperatures,
        min_logits,
        scores,
        winners,
        VOCAB=vocab_size,
        BLOCK=_BLOCK,
    )
    sampled = iter(winners.gather(1, scores.argmax(1, keepdim=True)).flatten().tolist())
    return [[next(sampled) for _ in params.positions] for params in metadata]


def _needs_sort(params: SamplingMetadata, vocab_size: int) -> bool:
    return not params.is_greedy and (
        params.top_p < 1 or 0 < params.top_k < vocab_size or params.min_p > 0
    )


def _min_logits(
    logits: Tensor,
    row_params: list[SamplingMetadata],
    temperatures: Tensor,
    device_config: DeviceConfig,
) -> Tensor:
    """The lowest logit in each row that `top_k`, then `top_p` and then `min_p` keep."""
    vocab_size = logits.shape[1]
    ranked = logits.sort(descending=True).values.float()
    last = device_config.indices(
        [[min(params.top_k or vocab_size, vocab_size) - 1] for params in row_params]
    )
    kth = ranked.gather(1, last)
    mass = (ranked / temperatures[:, None]).masked_fill(ranked < kth, -torch.inf).softmax(1)
    # Rounding could make a sum reach 1 early, and a top_p of 1 must cut nothing.
    top_p = device_config.send(
        torch.tensor([[d.top_p if d.top_p < 1 else 2.0] for d in row_params])
    )
    least = ranked.gather(1, (mass.cumsum(1) < top_p).sum(1, keepdim=True).minimum(last))[:, 0]
    margins = device_config.send(
        torch.tensor([params.min_p_margin * params.temperature for params in row_params])
    )
    return least.maximum(ranked[:, 0] - margins)


@triton.jit
def _best_of_each_block(
    logits,
    streams,
    temperatures,
    min_logits,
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
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        seed, position = tl.load(streams + 2 * row), tl.load(streams + 2 * row + 1)
        stream = _split_mix(_split_mix(seed.to(tl.uint64, bitcast=True), position * 0), position)
        score = score / temperature + _gumbel(_split_mix(stream, token))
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
