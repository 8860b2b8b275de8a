"""`sampling.sample` in C, which computes the noise only for tokens that could win."""

from collections.abc import Sequence
from ctypes import c_int64
from itertools import islice

import torch
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.sampling import SamplingMetadata, filter_logits


def sample(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
    counts = [len(params.positions) for params in metadata]
    if any(params.has_filters for params in metadata):
        pairs = zip(logits.split_with_sizes(counts), metadata, strict=True)
        logits = torch.cat(
            [filter_logits(rows, params) if params.has_filters else rows for rows, params in pairs]
        )
    each = [
        abi.SampleParams(params.seed % 2**64, position, _temperature_left(params))
        for params in metadata
        for position in params.positions
    ]
    shape, token_ids = (len(each), logits.shape[1]), (c_int64 * len(each))()
    abi.library().sample(
        abi.address(logits, *shape), (abi.SampleParams * len(each))(*each), *shape, token_ids
    )
    sampled = iter(token_ids)
    return [list(islice(sampled, count)) for count in counts]


def _temperature_left(params: SamplingMetadata) -> float:
    return 0 if params.is_greedy else 1 if params.has_filters else params.temperature
