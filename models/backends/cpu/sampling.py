"""Sampling in C, which computes the noise only for tokens that could win."""

import torch
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.sampling import SamplingTensors


def sample(
    logits: Tensor, vocabulary: Tensor | None, params: SamplingTensors, position_offset: int = 0
) -> Tensor:
    (count, size), token_ids = logits.shape, torch.empty(len(logits), dtype=torch.int64)
    ids = None if vocabulary is None else abi.address(vocabulary, size, dtype=torch.int64)
    abi.library().sample(
        *(abi.address(logits, count, size), count, size, ids),
        *(sampling_struct(params, count), position_offset, token_ids.data_ptr()),
    )
    return token_ids


def sampling_struct(params: SamplingTensors, count: int) -> abi.SamplingParams:
    integers = abi.address(params.integers, count, 3, dtype=torch.int64)
    return abi.SamplingParams(integers, abi.address(params.floats, count, 3))
