"""Made-up batches that take a pipeline through every shape of step, the largest included.

They compile its kernels, record its graphs and show how much memory a step can need.
"""

from collections.abc import Iterable, Iterator
from itertools import count, cycle

from eyrie.cluster.messages import Batch, Row, Sampling, Steering
from eyrie.cluster.scheduler.scheduler import Limits
from eyrie.cluster.topology import DRAFTER, Pipeline

_DEAREST = Sampling(temperature=1.0, top_p=0.5, num_top_logprobs=1)  # it sorts the logits
# Each way to draw, and whether under a grammar, which has the logits copied into float32.
_WAYS = [(_DEAREST, True), (Sampling(), False), (_DEAREST, False), (Sampling(), True)]


async def rehearse(pipeline: Pipeline, limits: Limits, sizes: Iterable[int]) -> None:
    """Only for an idle pipeline with nothing cached, since every row writes to page 0."""
    has_drafter = any(worker.address == DRAFTER for worker in pipeline.workers)
    for batch in make_batches(limits, sizes):
        pipeline.send(batch)
        for _ in range(1 + has_drafter):
            await pipeline.receive()


def make_batches(limits: Limits, sizes: Iterable[int]) -> Iterator[Batch]:
    """The largest come first, so that the rest fit in the memory that they leave."""
    budget, longest = limits.max_num_batched_tokens, limits.num_speculative_tokens
    batch_ids, ways = count(), cycle(_WAYS)
    for size in sorted({budget, *(size for size in sizes if size < budget)}, reverse=True):
        num_rows = min(size, limits.max_num_seqs)
        lengths = [len(range(first, size, num_rows)) for first in range(num_rows)]
        for num_proposals in range(longest, 0, -1) or [0]:
            way = next(ways)
            rows = [_make_row(length, num_proposals, *way, limits) for length in lengths]
            yield Batch(next(batch_ids), rows, [], [])


def _make_row(
    length: int, num_proposals: int, sampling: Sampling, is_guided: bool, limits: Limits
) -> Row:
    pages = [0] * -(-(length + num_proposals) // limits.page_size)
    num_drafts = min(length - 1, limits.num_speculative_tokens)
    steering = Steering(masks=[b"\xff"] * (num_drafts + 1)) if is_guided else None
    return Row("", [0] * length, 0, pages, None, sampling, num_drafts, num_proposals, (), steering)
