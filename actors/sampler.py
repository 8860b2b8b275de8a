"""Samples at the last stage.

To verify drafts, it samples at each one and keeps those that match.
"""

from collections.abc import Callable, Sequence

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


def sample_and_verify(
    batch: Batch, hidden: Tensor, head: Callable[[Tensor], Tensor], backend: Backend
) -> SamplerOutput:
    device_config = backend.device_config
    seqs, metadata, indices, stop = [], [], list[int](), 0
    for seq in batch.seqs:
        stop += len(seq.token_ids)
        if seq.sampling:
            positions = seq.sampled_positions
            seqs.append(seq)
            metadata.append(sampling_metadata(seq.sampling, positions))
            indices += range(stop - len(positions), stop)
    prompt_logprobs = _compute_prompt_logprobs(batch.seqs, hidden, head, device_config)
    if not seqs:
        return SamplerOutput(batch.id, [[] for _ in batch.seqs], {}, prompt_logprobs)
    logits = head(hidden[device_config.indices(indices)] if len(indices) < len(hidden) else hidden)
    sampled = iter(backend.sample(apply_logits_params(logits, seqs, device_config), metadata))
    all_accepted = [accept(seq.drafts, next(sampled)) if seq.sampling else [] for seq in batch.seqs]
    logprobs = _compute_logprobs(logits, batch.seqs, all_accepted, device_config)
    return SamplerOutput(batch.id, all_accepted, logprobs, prompt_logprobs)


def sampling_metadata(params: SamplingParams, positions: range) -> SamplingMetadata:
    filters = params.top_p, params.top_k
    return SamplingMetadata(positions, params.temperature, *filters, params.seed, params.min_p)


def _compute_logprobs(
    logits: Tensor,
    seqs: Sequence[ScheduledSeq],
    all_accepted: Sequence[list[int]],
    device_config: DeviceConfig,
) -> dict[int, list[TopLogprobs]]:
    """The logprobs of the kept tokens, from the unprocessed logits, where they were asked for."""
    counts, logit_rows, chosen, start = dict[int, int](), list[int](), list[int](), 0
    for index, (seq, accepted) in enumerate(zip(seqs, all_accepted, strict=True)):
        if seq.sampling is None:
            continue
        if (count := seq.sampling.num_top_logprobs) is not None:
            counts[index] = count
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
    device_config: DeviceConfig,
) -> dict[int, list[RankedLogprobs]]:
    """The logprobs of the prompt token that follows each position, where they were asked for."""
    by_seq, start = dict[int, list[RankedLogprobs]](), 0
    for index, seq in enumerate(seqs):
        if (count := seq.num_prompt_logprobs) is not None:
            known = seq.token_ids[: len(seq.token_ids) - seq.num_drafts]
            following, by_seq[index] = known[1:] + seq.next_token_ids[:1], []
            for at in range(0, len(following), _HEAD_ROWS):
                chosen = device_config.indices(following[at : at + _HEAD_ROWS])
                logits = head(hidden.narrow(0, start + at, len(chosen)))
                logprobs = top_logprobs(logits, chosen, count)
                by_seq[index] += zip(ranks(logits, chosen), logprobs, strict=True)
        start += len(seq.token_ids)
    return by_seq
