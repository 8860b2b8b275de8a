"""Dummy batches that take a pipeline through every shape of step, including the largest.

They compile the kernels, capture the CUDA graphs and show how much memory a step can need.
"""

from collections.abc import Iterable, Iterator
from itertools import count, cycle

from eyrie.cluster.messages import Batch, LogitsParams, SamplingParams, ScheduledSeq, pack_pages
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.topology import DRAFTER, Pipeline

_COSTLIEST = SamplingParams(temperature=1.0, top_p=0.5, num_top_logprobs=1)
# Each way to sample, with and without a grammar, which has the logits copied to float32.
_SAMPLING_MODES = [
    (_COSTLIEST, True),
    (SamplingParams(), False),
    (_COSTLIEST, False),
    (SamplingParams(), True),
]


async def warm_up(
    pipeline: Pipeline, scheduler_config: SchedulerConfig, sizes: Iterable[int]
) -> None:
    """The pipeline must be idle and have nothing cached, since every sequence writes to page 0."""
    has_drafter = any(worker.address == DRAFTER for worker in pipeline.workers)
    for batch in make_warmup_batches(scheduler_config, sizes):
        pipeline.send(batch)
        for _ in range(1 + has_drafter):
            await pipeline.receive()


def make_warmup_batches(scheduler_config: SchedulerConfig, sizes: Iterable[int]) -> Iterator[Batch]:
    """The largest batches come first, so that the others reuse their memory."""
    budget, longest = (
        scheduler_config.max_step_tokens,
        scheduler_config.num_speculative_tokens,
    )
    batch_ids, modes = count(), cycle(_SAMPLING_MODES)
    # A drafter that runs a block for each sequence reaches each size with fewer sequences.
    block_sizes = {1, scheduler_config.min_draft_slots or 1}
    wanted = {size // each for size in sizes for each in block_sizes}
    for size in sorted({budget, *(size for size in wanted if 0 < size < budget)}, reverse=True):
        num_seqs = min(size, scheduler_config.max_num_seqs)
        lengths = [len(range(first, size, num_seqs)) for first in range(num_seqs)]
        for num_proposals in range(longest, 0, -1) or [0]:
            mode = next(modes)
            seqs = [_make_seq(length, num_proposals, *mode, scheduler_config) for length in lengths]
            yield Batch(next(batch_ids), seqs, [], [])


def _make_seq(
    length: int,
    num_proposals: int,
    sampling: SamplingParams,
    has_grammar: bool,
    scheduler_config: SchedulerConfig,
) -> ScheduledSeq:
    pages = [0] * -(-(length + scheduler_config.max_draft_slots) // scheduler_config.page_size)
    page_tables = [pack_pages(pages)] * len(scheduler_config.cache_groups)
    num_drafts = min(length - 1, scheduler_config.max_drafts)
    logits_params = LogitsParams(masks=[b"\xff"] * (num_drafts + 1)) if has_grammar else None
    return ScheduledSeq(
        "",
        [0] * length,
        0,
        page_tables,
        [],
        sampling,
        num_drafts,
        num_proposals,
        (),
        logits_params,
    )
