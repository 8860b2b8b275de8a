"""Runs a one-layer Eagle-3 network several draft steps ahead from every answer token at once.

Row i at step t is what serving computes for draft t after token i+1: it is fed the row's own
previous state and the true token i+1+t, and attends to the first step's keys up to i and to its
own keys since. It should foresee what the target says at i+1+t.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.drafters.eagle3 import Eagle3Network
from eyrie.models.layers import Embedding
from eyrie.models.rotary import Rotary


class Sequences(NamedTuple):
    """Examples packed end to end, one row for each token but the last."""

    lengths: list[int]
    num_prompt_tokens: list[int]
    taps: Tensor  # [rows, taps * width]
    next_token_ids: Tensor  # [rows]


class Step(NamedTuple):
    """One draft step from each row that serving drafts from: the last of a prompt, and on."""

    logits: Tensor  # [drafting rows, draft vocabulary]
    rows: Tensor  # [drafting rows], the packed row whose next token it guesses
    is_valid: Tensor  # [drafting rows], false where that row is past the example's end


def unroll(
    network: Eagle3Network,
    embedding: Embedding,
    rotary: Rotary,
    batch: Sequences,
    window: int,
    num_steps: int,
) -> Iterator[Step]:
    (layer,) = network.layers
    device = batch.taps.device
    positions = torch.cat([torch.arange(length, device=device) for length in batch.lengths])
    sizes = torch.tensor([batch.lengths, batch.num_prompt_tokens], device=device)
    lengths, prompt_lengths = sizes.repeat_interleave(sizes[0], dim=1)
    drafting = (positions >= prompt_lengths - 1).nonzero()[:, 0]
    counts = (sizes[0] - sizes[1] + 1).tolist()

    # Prompt rows are needed for their keys only.
    joined, residual = network.enter(network.features(batch.taps), embedding(batch.next_token_ids))
    queries, first_keys = layer.project(joined, rotary(positions[:, None])[0])
    queries, residual = queries[drafting], residual[drafting]
    keys = [[block] for block in first_keys.split(batch.lengths)]

    for step in range(num_steps):
        attended = [
            _attend(own_queries, own_keys, window)
            for own_queries, own_keys in zip(queries.split(counts), keys, strict=True)
        ]
        logits, features = network.leave(layer.finish(torch.cat(attended), residual))
        ahead = positions[drafting] + step + 1
        is_valid = ahead < lengths[drafting]
        rows = torch.where(is_valid, drafting + step + 1, drafting)
        yield Step(logits, rows, is_valid)
        if step + 1 < num_steps:
            joined, residual = network.enter(features, embedding(batch.next_token_ids[rows]))
            queries, new_keys = layer.project(joined, rotary(ahead[:, None])[0])
            for own_keys, block in zip(keys, new_keys.split(counts), strict=True):
                own_keys.append(block)


def _attend(queries: Tensor, keys_values: Sequence[Tensor], window: int) -> Tensor:
    """One example's drafting rows, over the first step's keys and then each later step's."""
    count, length, step = len(queries), len(keys_values[0]), len(keys_values) - 1
    positions = torch.arange(length, device=queries.device)
    distance = positions[length - count :, None] - positions
    own = torch.eye(count, dtype=torch.bool, device=queries.device)
    mask = torch.cat([(distance >= 0) & (distance < window), *[own] * step], 1)
    keys, values = torch.cat(list(keys_values)).transpose(0, 1)[None].chunk(2, 1)
    attended = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys, values, mask, enable_gqa=True
    )
    return attended[0].transpose(0, 1).flatten(1)
