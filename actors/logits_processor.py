"""Applies each sequence's logit bias, penalties and grammar masks to a batch's logits.

Each position counts the drafts before it as generated. The host lists the few entries that change,
so a batch takes the same few kernel launches whatever its size.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eyrie.cluster.messages import LogitsParams, ScheduledSeq
from eyrie.models.device import DeviceConfig
from eyrie.models.logits import add_bias, apply_penalties, apply_token_masks

# The bias is finite, so that a banned token is still sampled if a grammar allows no other.
_BAN_BIAS = -1e9

_Columns = tuple[NDArray[Any], ...]


class _SeqLogits(NamedTuple):
    """One sequence's share of the logits."""

    logits_params: LogitsParams
    seq: ScheduledSeq
    logit_rows: NDArray[np.int64]  # [positions], the rows of the logits that belong to it
    vocab_size: int

    def flat_indices(self, token_ids: NDArray[Any]) -> NDArray[np.int64]:
        return self.logit_rows[:, None] * self.vocab_size + token_ids.astype(np.int64)


def apply_logits_params(
    logits: Tensor, seqs: Sequence[ScheduledSeq], device_config: DeviceConfig
) -> Tensor:
    """`logits` has a row for each sampled position of each sequence. It is not modified."""
    per_seq, stop = [], 0
    for seq in seqs:
        start, stop = stop, stop + seq.num_drafts + 1
        if seq.logits_params:
            per_seq.append(
                _SeqLogits(seq.logits_params, seq, np.arange(start, stop), logits.shape[1])
            )
    if not per_seq:
        return logits
    logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    for change, columns in (
        (
            add_bias,
            [
                _biases(each)
                for each in per_seq
                if each.logits_params.bias or each.logits_params.banned_token_ids
            ],
        ),
        (
            apply_penalties,
            [_penalties(each) for each in per_seq if each.logits_params.has_penalties],
        ),
        (apply_token_masks, [_masks(each) for each in per_seq if each.logits_params.masks]),
    ):
        if columns:
            change(logits, *_send(columns, device_config))
    return logits


def _biases(own: _SeqLogits) -> _Columns:
    logits_params = own.logits_params
    token_ids = np.array([*logits_params.bias, *logits_params.banned_token_ids])
    amounts = np.zeros((len(own.logit_rows), len(token_ids)), np.float32)
    amounts[:, : len(logits_params.bias)] = list(logits_params.bias.values())
    is_early = np.array(own.seq.sampled_positions) < logits_params.banned_until
    amounts[is_early, len(logits_params.bias) :] = _BAN_BIAS
    return own.flat_indices(token_ids).ravel(), amounts.ravel()


def _penalties(own: _SeqLogits) -> _Columns:
    logits_params, drafts = own.logits_params, np.array(own.seq.drafts, np.int32)
    seen_ids = np.frombuffer(logits_params.seen_ids, np.int32)
    token_ids = np.append(seen_ids, np.setdiff1d(drafts, seen_ids))
    counts = np.zeros((len(own.logit_rows), len(token_ids)), np.float32)
    counts[1:] = np.cumsum(drafts[:, None] == token_ids, 0)
    counts[:, : len(seen_ids)] += np.frombuffer(logits_params.counts, np.int32)
    is_generated = counts > 0
    is_seen = is_generated | (np.arange(len(token_ids)) < len(seen_ids))
    factors = np.where(is_seen, np.float32(logits_params.repetition_penalty), np.float32(1))
    deductions = counts * logits_params.frequency_penalty + is_generated * np.float32(
        logits_params.presence_penalty
    )
    return own.flat_indices(token_ids).ravel(), factors.ravel(), deductions.ravel()


def _masks(own: _SeqLogits) -> _Columns:
    width = -(-own.vocab_size // 8)
    packed = b"".join(mask[:width].ljust(width, b"\0") for mask in own.logits_params.masks)
    return own.logit_rows, np.frombuffer(packed, np.uint8).reshape(-1, width)


def _send(per_seq: Iterable[_Columns], device_config: DeviceConfig) -> list[Tensor]:
    columns = map(np.concatenate, zip(*per_seq, strict=True))
    return [device_config.send(torch.from_numpy(column)) for column in columns]
