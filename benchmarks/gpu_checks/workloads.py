"""The batches that are timed and compared, and a stage with the contexts that they follow."""

import random
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

from eyrie.actors.plan import PipelinePlan
from eyrie.actors.stage import StageWorker
from eyrie.cluster.messages import Batch, SamplingParams, ScheduledSeq, pack_pages
from eyrie.models.backends.select import select_backend
from gpu_checks.bench import Bench, Sizes

LONG_STREAM = 0  # the others have room for only a short context
VERIFIED = 4  # a token and three drafts


class Tokens(NamedTuple):
    """Consecutive tokens of one stream. Each stream has a fixed text."""

    stream: int
    start: int
    length: int


class Workload(NamedTuple):
    seqs: list[Tokens]
    is_prefill: bool = False
    sampling: SamplingParams = SamplingParams()


def short_workloads(sizes: Sizes) -> dict[str, Workload]:
    return {
        f"prefill {sizes.chunk}": Workload([Tokens(LONG_STREAM, 0, sizes.chunk)], is_prefill=True),
        "decode": short_streams(sizes, 1),
        "verify": short_streams(sizes, 1, VERIFIED),
        f"decode {sizes.num_streams} streams": short_streams(sizes, sizes.num_streams),
    }


def long_workloads(sizes: Sizes) -> dict[str, Workload]:
    end, late = sizes.long_context, sizes.long_context - sizes.chunk
    beside = short_streams(sizes, 8, VERIFIED).seqs
    return {
        f"prefill {length} after {late}": Workload([Tokens(LONG_STREAM, late, length)], True)
        for length in (sizes.chunk // 8, sizes.chunk)
    } | {
        f"decode after {end}": Workload([Tokens(LONG_STREAM, end, 1)]),
        f"verify after {end}, beside {len(beside)} short streams": Workload(
            [Tokens(LONG_STREAM, end, VERIFIED), *beside]
        ),
    }


def short_streams(sizes: Sizes, count: int, length: int = 1) -> Workload:
    streams = range(1, 1 + min(count, sizes.num_streams))
    return Workload([Tokens(stream, sizes.short_context, length) for stream in streams])


@cache
def text_of(stream: int, sizes: Sizes, vocab_size: int) -> list[int]:
    context = sizes.long_context if stream == LONG_STREAM else sizes.short_context
    return random.Random(stream).choices(range(vocab_size), k=context + VERIFIED)


def pages_of(stream: int, sizes: Sizes) -> range:
    """The streams' pages lie one after another, each in descending order."""
    long, short = (
        (n + VERIFIED) // sizes.page + 1 for n in (sizes.long_context, sizes.short_context)
    )
    stop = long + stream * short
    return range(stop - (short if stream else long), stop)[::-1]


def with_room_for_streams(plan: PipelinePlan, sizes: Sizes) -> PipelinePlan:
    return plan.with_cache(pages_of(sizes.num_streams, sizes)[0] + 1, 0)


class Stepper:
    """Gives batches to a stage that holds the whole model, as the coordinator would."""

    def __init__(self, bench: Bench, plan: PipelinePlan, stage: StageWorker | None = None) -> None:
        plan = with_room_for_streams(plan, bench.sizes)
        self.stage = stage or StageWorker(plan, select_backend(plan.device_config), 0, _discard)
        self._bench, self._vocab_size = bench, plan.target.spec.vocab_size
        self.num_pages, self._num_prefilled = plan.scheduler_config.num_pages, Counter[int]()

    def prepare(self, workload: Workload) -> Batch:
        """The workload's batch. Any of its contexts that the stage lacks is prefilled now."""
        for stream, stop, _ in workload.seqs:
            for start in range(self._num_prefilled[stream], stop, self._bench.sizes.chunk):
                chunk = Tokens(stream, start, min(self._bench.sizes.chunk, stop - start))
                self.run(Batch(0, [self._schedule(chunk)], [], []))
                self._num_prefilled[stream] = start + chunk.length
        seqs = [
            self._schedule(each, workload.sampling, 0 if workload.is_prefill else each.length - 1)
            for each in workload.seqs
        ]
        return Batch(0, seqs, [], [])

    def run(self, batch: Batch) -> None:
        self.stage.handle(batch, {})

    def time(self, workloads: Mapping[str, Workload], label: str = "") -> dict[str, float | None]:
        """Whole steps, from the coordinator's message to the tokens on the host."""
        times = {}
        for name, workload in workloads.items():
            with self._bench.attempt(label + name):
                step = partial(self.run, self.prepare(workload))
                times[name] = self._bench.time(label + name, step)
        return times

    def _schedule(
        self, tokens: Tokens, sampling: SamplingParams | None = None, num_drafts: int = 0
    ) -> ScheduledSeq:
        (stream, start, length), sizes = tokens, self._bench.sizes
        token_ids = text_of(stream, sizes, self._vocab_size)[start : start + length]
        pages = pack_pages(pages_of(stream, sizes)[: -(-(start + length) // sizes.page)])
        return ScheduledSeq("", token_ids, start, [pages], [], sampling, num_drafts)


def _discard(*message: object) -> None:
    """Stands for the link to the coordinator."""
