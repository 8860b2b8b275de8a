"""The pacer in the real scheduler, on a machine whose costs and whose drafter's skill are known."""

import random
from collections import Counter

import pytest

from eyrie.cluster.messages import Proposal, Verdict
from eyrie.cluster.pacer import Pacer
from eyrie.cluster.scheduler import Limits, Scheduler
from tests.kit.simulation import make_request

LONGEST = 4


def seconds_to_verify(num_rows):
    """Eight rows cost what one does."""
    return 0.002 + 0.001 * max(8, num_rows)


def seconds_to_draft(length):
    return 0.0005 * (length + 1) if length else 0


def best_speed(num_requests, skill):
    return max(
        num_requests
        * sum(skill**place for place in range(length + 1))
        / (seconds_to_verify(num_requests * (length + 1)) + seconds_to_draft(length))
        for length in range(LONGEST + 1)
    )


class Machine:
    def __init__(self, num_requests):
        self.chance, self.now, self.lengths = random.Random(0), 0.0, Counter()
        limits = Limits(64, 10**4, 0, 64, 512, LONGEST, share_prefixes=False, copy_repeats=False)
        self.scheduler = Scheduler(limits, has_drafter=True)
        self.scheduler.pacer = Pacer(LONGEST, clock=lambda: self.now)
        for _ in range(num_requests):
            self.scheduler.add(make_request(0, max_tokens=9000))

    def speed(self, num_steps, skill, slowdown=1):
        """Tokens a second. Each step's time is off by up to a fifth, and a few stall."""
        started, tokens = self.now, 0
        for _ in range(num_steps):
            (batch,) = self.scheduler.schedule()
            noise = slowdown * self.chance.uniform(0.8, 1.2)
            self.now += noise * seconds_to_verify(sum(len(row.token_ids) for row in batch.rows))
            if self.chance.random() < 0.02:
                self.now, started = self.now + 1, started + 1
            runs = [[0] * (1 + self._num_right(row.num_drafts, skill)) for row in batch.rows]
            tokens += sum(map(len, runs))
            self.scheduler.apply(Verdict(batch.id, runs))
            self.now += noise * seconds_to_draft(batch.rows[0].num_proposals)
            self.lengths[batch.rows[0].num_proposals] += 1
            self.scheduler.apply(Proposal(batch.id, [[0] * r.num_proposals for r in batch.rows]))
        return tokens / (self.now - started) * slowdown

    def _num_right(self, num_drafts, skill):
        return next((n for n in range(num_drafts) if self.chance.random() >= skill), num_drafts)


@pytest.mark.parametrize("num_requests", [1, 4, 8, 48])
@pytest.mark.parametrize("skill", [0, 0.3, 0.65, 0.95])
def test_it_comes_close_to_the_best_fixed_length(num_requests, skill):
    assert Machine(num_requests).speed(600, skill) > 0.9 * best_speed(num_requests, skill)


@pytest.mark.parametrize(("num_requests", "skill"), [(1, 0), (48, 0.5)])
def test_a_useless_drafter_or_a_full_batch_ends_drafting(num_requests, skill):
    machine = Machine(num_requests)
    machine.speed(400, skill)
    assert machine.lengths[0] > 300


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
    scheduler = Scheduler(Limits(8, 2, 0, 8, 16), has_drafter=True)
    scheduler.add(request := make_request(0, 1, 0, max_tokens=8))
    for batch_id in 0, 1:
        assert [batch.id for batch in scheduler.schedule()] == [batch_id]
        scheduler.apply(Verdict(batch_id, [[1]]))
    assert (scheduler.schedule(), request.num_published_pages) == ([], 0)
    scheduler.apply(Proposal(0, [[]]))
    assert (len(scheduler.schedule()), request.num_published_pages) == (1, 1)
