"""The last stage's messages to the drafter.

A drafter that is asked for no drafts must still fill its KV, and waking it at every step costs a
small model several percent of its speed. So consecutive deferred steps of the same requests reach
it as one. It gets all steps in their order, so a page is always written before it is next used.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from msgspec.structs import replace
from torch import Tensor

from eyrie.actors.plan import PipelinePlan
from eyrie.actors.worker import Send, Tensors
from eyrie.cluster.messages import DraftInput, ScheduledSeq
from eyrie.cluster.topology import DRAFTER


class DraftFeed:
    def __init__(self, plan: PipelinePlan, send: Send) -> None:
        self._send, self._device_config = send, plan.device_config
        self._cache_group = plan.kv_layout.drafter_group
        self._max_tokens = plan.scheduler_config.max_num_batched_tokens
        self.forget()

    def add(self, step: DraftInput, tensors: Tensors) -> None:
        if not step.batch.defers_drafter:
            self._flush()
            self._send(DRAFTER, step, tensors)
            return
        states = tensors["aux_hidden_states"]
        if not self._continues(step) or self._num_tokens + len(states) > self._max_tokens:
            self._flush()
        self._steps.append(step)
        self._states.append(states)
        self._num_tokens += len(states)

    def forget(self) -> None:
        self._steps: list[DraftInput] = []
        self._states: list[Tensor] = []
        self._num_tokens = 0

    def _continues(self, step: DraftInput) -> bool:
        if not self._steps or len(step.batch.seqs) != len((last := self._steps[-1]).batch.seqs):
            return False
        return all(map(self._follows, step.batch.seqs, last.batch.seqs, last.token_ids))

    def _follows(self, seq: ScheduledSeq, before: ScheduledSeq, sampled: list[int]) -> bool:
        """It must have kept its pages: one that a window has freed may now be another request's."""
        pages, earlier_pages = (each.page_tables[self._cache_group] for each in (seq, before))
        return (
            seq.request_id == before.request_id
            and seq.start == before.start + before.count_valid(sampled)
            and pages[: len(earlier_pages)] == earlier_pages
        )

    def _flush(self) -> None:
        if self._steps:
            step, rows = _join(self._steps)
            states = torch.cat(self._states)[self._device_config.indices(rows)]
            self._send(DRAFTER, step, {"aux_hidden_states": states})
            self.forget()


def _join(steps: Sequence[DraftInput]) -> tuple[DraftInput, list[int]]:
    """One step like the last, but from where the first began, and its rows among all of theirs."""
    *earlier, last = steps
    all_seqs = [seq for step in steps for seq in step.batch.seqs]
    offsets = list(accumulate((len(seq.token_ids) for seq in all_seqs), initial=0))
    seqs, rows, num_seqs = [], list[int](), len(last.batch.seqs)
    for index in range(num_seqs):
        own, token_ids = all_seqs[index::num_seqs], list[int]()
        counts = [step.batch.seqs[index].count_valid(step.token_ids[index]) for step in earlier]
        counts.append(len(own[-1].token_ids))
        for seq, count, offset in zip(own, counts, offsets[index:-1:num_seqs], strict=True):
            token_ids += seq.token_ids[:count]
            rows += range(offset, offset + count)
        start, redone = own[0].start, own[0].redone_token_ids
        seqs.append(replace(own[-1], token_ids=token_ids, start=start, redone_token_ids=redone))
    return DraftInput(replace(last.batch, seqs=seqs), last.token_ids), rows
