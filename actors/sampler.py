"""The end of the last stage. Verification is sampling: draw at each draft, and keep what agrees."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from eyrie.actors.logits_processor import steer
from eyrie.cluster.messages import Batch, SamplerOutput, ScheduledSeq, TopLogprobs
from eyrie.models.backends import triton as kernels
from eyrie.models.backends.cpu import sampling as native
from eyrie.models.device import DeviceConfig
from eyrie.models.logits import rank
from eyrie.models.sampling import SamplingMetadata, accept, sample


def verify(
    batch: Batch, hidden: Tensor, head: Callable[[Tensor], Tensor], device_config: DeviceConfig
) -> SamplerOutput:
    seqs, draws, indices, stop = [], [], list[int](), 0
    for seq in batch.seqs:
        stop += len(seq.token_ids)
        if how := seq.sampling:
            positions = seq.sampled_positions
            seqs.append(seq)
            draws.append(
                SamplingMetadata(
                    positions, how.temperature, how.top_p, how.top_k, how.seed, how.min_p
                )
            )
            indices += range(stop - len(positions), stop)
    if not seqs:
        return SamplerOutput(batch.id, [[] for _ in batch.seqs])
    logits = head(hidden[device_config.indices(indices)] if len(indices) < len(hidden) else hidden)
    drawn = iter(_sampler(device_config)(steer(logits, seqs, device_config), draws))
    runs = [accept(seq.drafts, next(drawn)) if seq.sampling else [] for seq in batch.seqs]
    return SamplerOutput(batch.id, runs, _rank(logits, batch.seqs, runs, device_config))


def _sampler(
    device_config: DeviceConfig,
) -> Callable[[Tensor, Sequence[SamplingMetadata]], list[list[int]]]:
    if device_config.fuse:
        return partial(kernels.sample, device_config=device_config)
    return native.sample if device_config.is_native else sample


def _rank(
    logits: Tensor,
    seqs: Sequence[ScheduledSeq],
    runs: Sequence[list[int]],
    device_config: DeviceConfig,
) -> dict[int, list[TopLogprobs]]:
    """The model's own log-probabilities for the kept tokens of the rows that want them."""
    counts, lines, chosen, start = dict[int, int](), list[int](), list[int](), 0
    for index, (seq, run) in enumerate(zip(seqs, runs, strict=True)):
        if seq.sampling is None:
            continue
        if (count := seq.sampling.num_top_logprobs) is not None:
            counts[index] = count
            lines += range(start, start + len(run))
            chosen += run
        start += seq.num_drafts + 1
    if not counts:
        return {}
    own = logits[device_config.indices(lines)]
    rankings = iter(rank(own, device_config.indices(chosen), max(counts.values())))
    return {at: [next(rankings)[: 1 + count] for _ in runs[at]] for at, count in counts.items()}
