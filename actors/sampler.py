"""Samples at the last stage.

To verify drafts, it samples at each one and keeps those that match.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from eyrie.actors.logits_processor import apply_logits_params
from eyrie.cluster.messages import (
    Batch,
    RankedLogprobs,
    SamplerOutput,
    SamplingParams,
    ScheduledSeq,
    TopLogprobs,
)
from eyrie.models.backends.interface import Backend
from eyrie.models.device import DeviceConfig
from eyrie.models.logits import ranks, top_logprobs
from eyrie.models.sampling import SamplingMetadata, accept

_HEAD_ROWS = 64  # the logits of a whole chunk of prefill would take gigabytes
_MAX_SAMPLED_ROWS = 256  # and so would those of a full batch's drafts


class _Group(NamedTuple):
    """Sequences that are sampled together."""

    indices: list[int]  # in the batch
    metadata: list[SamplingMetadata]
    rows: list[int]  # of the hidden states


def sample_and_verify(
    batch: Batch, hidden: Tensor, head: Callable[[Tensor], Tensor], backend: Backend
) -> SamplerOutput:
    device_config = backend.device_config
    prompt_logprobs = _compute_prompt_logprobs(batch.seqs, hidden, head, backend)
    accepted: list[list[int]] = [[] for _ in batch.seqs]
    logprobs: dict[int, list[TopLogprobs]] = {}
    for group in _group_sampled(batch.seqs):
        seqs = {index: batch.seqs[index] for index in group.indices}
        backend.select_adapters((seq.lora_id, seq.num_drafts + 1) for seq in seqs.values())
        is_whole = len(group.rows) == len(hidden)
        logits = head(hidden if is_whole else hidden[device_config.indices(group.rows)])
        sampled = backend.sample(
            apply_logits_params(logits, list(seqs.values()), device_config), group.metadata
        )
        for (index, seq), token_ids in zip(seqs.items(), sampled, strict=True):
            accepted[index] = accept(seq.drafts, token_ids)
        logprobs |= _compute_logprobs(logits, seqs, accepted, device_config)
    return SamplerOutput(batch.id, accepted, logprobs, prompt_logprobs)


def sampling_metadata(params: SamplingParams, positions: range) -> SamplingMetadata:
    filters = params.top_p, params.top_k
    return SamplingMetadata(positions, params.temperature, *filters, params.seed, params.min_p)


def _group_sampled(seqs: Sequence[ScheduledSeq]) -> list[_Group]:
    groups, stop = list[_Group](), 0
    for index, seq in enumerate(seqs):
        stop += len(seq.token_ids)
        if seq.sampling:
            positions = seq.sampled_positions
            if not groups or len(groups[-1].rows) + len(positions) > _MAX_SAMPLED_ROWS:
                groups.append(_Group([], [], []))
            groups[-1].indices.append(index)
            groups[-1].metadata.append(sampling_metadata(seq.sampling, positions))
            groups[-1].rows.extend(range(stop - len(positions), stop))
    return groups


def _compute_logprobs(
    logits: Tensor,
    seqs: Mapping[int, ScheduledSeq],
    all_accepted: Sequence[list[int]],
    device_config: DeviceConfig,
) -> dict[int, list[TopLogprobs]]:
    """The logprobs of the kept tokens, from the unprocessed logits, where they were asked for."""
    counts, logit_rows, chosen, start = dict[int, int](), list[int](), list[int](), 0
    for index, seq in seqs.items():
        if seq.sampling and (count := seq.sampling.num_top_logprobs) is not None:
            counts[index], accepted = count, all_accepted[index]
            logit_rows += range(start, start + len(accepted))
            chosen += accepted
        start += seq.num_drafts + 1
    if not counts:
        return {}
    own = logits[device_config.indices(logit_rows)]
    logprobs = iter(top_logprobs(own, device_config.indices(chosen), max(counts.values())))
    return {
        at: [next(logprobs)[: 1 + count] for _ in all_accepted[at]] for at, count in counts.items()
    }


def _compute_prompt_logprobs(
    seqs: Sequence[ScheduledSeq],
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    backend: Backend,
) -> dict[int, list[RankedLogprobs]]:
    """The logprobs of the prompt token that follows each position, where they were asked for."""
    by_seq, start = dict[int, list[RankedLogprobs]](), 0
    for index, seq in enumerate(seqs):
        if (count := seq.num_prompt_logprobs) is not None:
            backend.select_adapters([(seq.lora_id, _HEAD_ROWS)])
            known = seq.token_ids[: len(seq.token_ids) - seq.num_drafts]
            following, by_seq[index] = known[1:] + seq.next_token_ids[:1], []
            for at in range(0, len(following), _HEAD_ROWS):
                chosen = backend.device_config.indices(following[at : at + _HEAD_ROWS])
                logits = head(hidden.narrow(0, start + at, len(chosen)))
                logprobs = top_logprobs(logits, chosen, count)
                by_seq[index] += zip(ranks(logits, chosen), logprobs, strict=True)
        start += len(seq.token_ids)
    return by_seq
