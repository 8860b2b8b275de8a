"""The end of the last stage. Verification is sampling: draw at each draft, and keep what agrees."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from eyrie.actors.logits_processor import steer
from eyrie.cluster.messages import Batch, Ranking, Row, Verdict
from eyrie.models.backends import triton as kernels
from eyrie.models.backends.cpu import sampling as native
from eyrie.models.device import Placement
from eyrie.models.logits import rank
from eyrie.models.sampling import Draw, accept, sample


def verify(
    batch: Batch, hidden: Tensor, head: Callable[[Tensor], Tensor], placement: Placement
) -> Verdict:
    rows, draws, indices, stop = [], [], list[int](), 0
    for row in batch.rows:
        stop += len(row.token_ids)
        if how := row.sampling:
            positions = row.drawn_positions
            rows.append(row)
            draws.append(
                Draw(positions, how.temperature, how.top_p, how.top_k, how.seed, how.min_p)
            )
            indices += range(stop - len(positions), stop)
    if not rows:
        return Verdict(batch.id, [[] for _ in batch.rows])
    logits = head(hidden[placement.indices(indices)] if len(indices) < len(hidden) else hidden)
    drawn = iter(_sampler(placement)(steer(logits, rows, placement), draws))
    runs = [accept(row.drafts, next(drawn)) if row.sampling else [] for row in batch.rows]
    return Verdict(batch.id, runs, _rank(logits, batch.rows, runs, placement))


def _sampler(placement: Placement) -> Callable[[Tensor, Sequence[Draw]], list[list[int]]]:
    if placement.fuse:
        return partial(kernels.sample, placement=placement)
    return native.sample if placement.is_native else sample


def _rank(
    logits: Tensor, rows: Sequence[Row], runs: Sequence[list[int]], placement: Placement
) -> dict[int, list[Ranking]]:
    """The model's own log-probabilities for the kept tokens of the rows that want them."""
    counts, lines, chosen, start = dict[int, int](), list[int](), list[int](), 0
    for index, (row, run) in enumerate(zip(rows, runs, strict=True)):
        if row.sampling is None:
            continue
        if (count := row.sampling.num_top_logprobs) is not None:
            counts[index] = count
            lines += range(start, start + len(run))
            chosen += run
        start += row.num_drafts + 1
    if not counts:
        return {}
    own = logits[placement.indices(lines)]
    rankings = iter(rank(own, placement.indices(chosen), max(counts.values())))
    return {at: [next(rankings)[: 1 + count] for _ in runs[at]] for at, count in counts.items()}
