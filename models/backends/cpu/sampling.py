"""`sampling.sample`, which takes a logarithm only for tokens that the noise might let win."""

from collections.abc import Sequence
from ctypes import c_int64
from itertools import islice

import torch
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.sampling import SamplingMetadata, narrow


def sample(logits: Tensor, draws: Sequence[SamplingMetadata]) -> list[list[int]]:
    counts = [len(draw.positions) for draw in draws]
    if any(draw.is_narrow for draw in draws):
        pairs = zip(logits.split_with_sizes(counts), draws, strict=True)
        logits = torch.cat([narrow(rows, draw) if draw.is_narrow else rows for rows, draw in pairs])
    each = [
        abi.SampleParams(draw.seed % 2**64, position, _temperature_left(draw))
        for draw in draws
        for position in draw.positions
    ]
    shape, token_ids = (len(each), logits.shape[1]), (c_int64 * len(each))()
    abi.library().sample(
        abi.address(logits, *shape), (abi.SampleParams * len(each))(*each), *shape, token_ids
    )
    drawn = iter(token_ids)
    return [list(islice(drawn, count)) for count in counts]


def _temperature_left(draw: SamplingMetadata) -> float:
    return 0 if draw.is_greedy else 1 if draw.is_narrow else draw.temperature
