"""The draft length's controller in the real scheduler, with known costs and acceptance rates."""

import random
from collections import Counter

import pytest

from eyrie.cluster.messages import DraftOutput, SamplerOutput
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.scheduler.draft_length import DraftLengthController
from eyrie.cluster.scheduler.scheduler import Scheduler
from tests.kit.marks import slow
from tests.kit.simulation import make_request

LONGEST = 4


def seconds_to_verify(num_tokens):
    """Eight tokens cost what one does."""
    return 0.002 + 0.001 * max(8, num_tokens)


def seconds_to_draft(length, per_block=0):
    return (per_block or 0.0005 * (length + 1)) if length else 0


def best_speed(num_requests, skill, per_block=0):
    return max(
        num_requests
        * sum(skill**place for place in range(length + 1))
        / (seconds_to_verify(num_requests * (length + 1)) + seconds_to_draft(length, per_block))
        for length in range(LONGEST + 1)
    )


class Machine:
    """Its stages are queues. Each client asks again as soon as it has its answer."""

    def __init__(
        self,
        num_clients,
        longest=LONGEST,
        num_stages=1,
        budget=512,
        prompt=1,
        answer=9000,
        per_block=0,
    ):
        self.chance, self.now, self.lengths = random.Random(0), 0.0, Counter()
        self._longest, self._prompt, self._answer = longest, prompt, answer
        self._per_block, self.num_deferred = per_block, 0
        self._free_at, self._results = [0.0] * num_stages, []
        scheduler_config = SchedulerConfig(
            256, 10**4, 0, 128, budget, longest, enable_prefix_caching=False, prompt_lookup=False
        )
        self.scheduler = Scheduler(
            scheduler_config, num_devices=num_stages, has_drafter=longest > 0
        )
        self.scheduler.draft_length_controller = DraftLengthController(
            longest, num_stages, clock=lambda: self.now, drafts_in_blocks=per_block > 0
        )
        for _ in range(num_clients):
            self._ask()

    def speed(self, num_steps, skill, slowdown=1):
        """Tokens per second. Each step's time is off by up to a fifth."""
        started, tokens = self.now, 0
        while num_steps:
            for batch in self.scheduler.schedule():
                self._run(batch, skill, slowdown * self.chance.uniform(0.8, 1.2))
            self._results.sort(key=lambda timed: timed[0])
            self.now, result = self._results.pop(0)
            num_steps -= isinstance(result, SamplerOutput)
            for update in self.scheduler.apply(result):
                tokens += len(update.token_ids)
                if update.finish_reason:
                    self._ask()
        return tokens / (self.now - started) * slowdown

    def _ask(self):
        length = self.chance.randint(self._answer // 2, self._answer)
        self.scheduler.add(make_request(*[0] * self._prompt, max_tokens=length))

    def _run(self, batch, skill, noise):
        at, seqs = self.now, batch.seqs
        seconds = noise * seconds_to_verify(sum(len(seq.token_ids) for seq in seqs))
        for stage, free_at in enumerate(self._free_at):
            at = self._free_at[stage] = max(at, free_at) + seconds / len(self._free_at)
        runs = [[0] * (1 + self._num_right(seq, skill)) if seq.sampling else [] for seq in seqs]
        self._results.append((at, SamplerOutput(batch.id, runs)))
        if self._longest:
            length = max(seq.num_proposals for seq in seqs)
            self.lengths[length] += 1
            self._free_at[-1] += noise * seconds_to_draft(length, self._per_block)
            drafts = [[0] * seq.num_proposals for seq in seqs]
            self.num_deferred += batch.defers_drafter
            if not batch.defers_drafter:
                self._results.append((self._free_at[-1], DraftOutput(batch.id, drafts)))

    def _num_right(self, seq, skill):
        wrong = (n for n in range(seq.num_drafts) if self.chance.random() >= skill)
        return next(wrong, seq.num_drafts)


@pytest.mark.parametrize("num_requests", [1, 4, 8, 48])
@pytest.mark.parametrize("skill", [0, 0.3, 0.65, 0.95])
def test_it_comes_close_to_the_best_fixed_length(num_requests, skill):
    assert Machine(num_requests).speed(600, skill) > 0.9 * best_speed(num_requests, skill)


@pytest.mark.parametrize(("per_block", "skill"), [(0.002, 0.8), (0.02, 0.95), (0.03, 0.6)])
def test_a_drafter_of_blocks_drafts_only_if_its_block_pays(per_block, skill):
    machine = Machine(1, per_block=per_block)
    machine.speed(200, skill)
    assert machine.speed(600, skill) > 0.85 * best_speed(1, skill, per_block)


@pytest.mark.parametrize(("num_requests", "skill"), [(1, 0), (48, 0.5)])
def test_a_useless_drafter_or_a_full_batch_ends_drafting(num_requests, skill):
    machine = Machine(num_requests)
    machine.speed(400, skill)
    assert machine.lengths[0] > 340 and machine.num_deferred > 280


@pytest.mark.parametrize("skill", [0, 0.6])
@pytest.mark.parametrize(
    "load",
    [
        {"num_clients": 48, "num_stages": 2},
        slow({"num_clients": 64, "num_stages": 4}),
        slow({"num_clients": 64, "budget": 128}),
        slow({"num_clients": 64, "budget": 256, "prompt": 90, "answer": 128}),
        {"num_clients": 16, "budget": 256, "prompt": 350, "answer": 128},
    ],
    ids=str,
)
def test_drafting_costs_little_with_several_batches_a_full_budget_or_arrivals(load, skill):
    without = Machine(**load, longest=0).speed(1000, skill)
    assert Machine(**load).speed(1000, skill) > 0.9 * without


def test_one_stalled_step_does_not_end_drafting():
    for stalled_at in range(8):
        machine = Machine(1)
        machine.speed(stalled_at + 1, skill=0.8)
        machine.speed(1, skill=0.8, slowdown=100)
        assert machine.speed(400, skill=0.8) > 0.9 * best_speed(1, 0.8)


def test_it_drafts_again_when_the_drafter_turns_useful():
    machine = Machine(1)
    machine.speed(500, skill=0)
    machine.speed(400, skill=0.8)
    assert machine.speed(400, skill=0.8) > 0.9 * best_speed(1, 0.8)


def test_a_machine_that_slows_down_does_not_mislead_it():
    machine = Machine(1)
    machine.speed(100, skill=0.8)
    assert machine.speed(300, skill=0.8, slowdown=3) > 0.9 * best_speed(1, 0.8)


def test_without_drafts_a_step_does_not_wait_for_the_drafter_but_its_pages_do():
    scheduler = Scheduler(SchedulerConfig(8, 2, 0, 8, 16), has_drafter=True)
    scheduler.add(request := make_request(0, 1, 0, max_tokens=8))
    for batch_id in 0, 1:
        assert [batch.id for batch in scheduler.schedule()] == [batch_id]
        scheduler.apply(SamplerOutput(batch_id, [[1]]))
    assert (scheduler.schedule(), request.num_published_pages) == ([], 0)
    scheduler.apply(DraftOutput(0, [[]]))
    assert (len(scheduler.schedule()), request.num_published_pages) == (1, 1)
