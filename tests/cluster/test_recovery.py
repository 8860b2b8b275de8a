"""Who is blamed when workers are lost, and when one counts as stalled."""

import asyncio
import random

import pytest

from eyrie.cluster import watchdog as deadlines
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import (
    Batch,
    DraftOutput,
    EncodeImage,
    ImageEncoded,
    SamplerOutput,
    ScheduledSeq,
)
from eyrie.cluster.topology import DRAFTER, ENCODER
from eyrie.cluster.watchdog import TimeBudget, Watchdog
from tests.kit.rig import assert_idle
from tests.kit.simulation import Simulation, expected_output, make_request

POISON = b"kills its encoder"


class Poisoned(Simulation):
    """A stage dies when it computes the culprit at `position`, and an encoder on `POISON`."""

    culprit, position, num_losses = None, None, 0

    def _on_stage(self, batch):
        if any(seq.request_id == self.culprit and seq.end > self.position for seq in batch.seqs):
            return self._die()
        return super()._on_stage(batch)

    def _on_encoding(self, command):
        return self._die() if command.digest == POISON else super()._on_encoding(command)

    def _die(self):
        self.num_losses += 1
        self.lose_workers()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("phase", ["encoding", "prefill", "decoding"])
def test_a_request_that_keeps_killing_workers_fails_alone(phase, seed):
    chance = random.Random(seed)
    run = Poisoned(chance, drafter="text", num_devices=seed % 3 + 1, num_pages=300)
    others = [make_request(n % 2, b"A", 1, max_tokens=60) for n in range(5)]
    culprit = make_request(1, 1, POISON if phase == "encoding" else b"B", 0, max_tokens=60)
    run.culprit, run.position = culprit.id, 3 if phase == "prefill" else 30
    for request in chance.sample([culprit, *others], k=6):
        run.add(request)
    run.run()
    assert list(run.errors) == [culprit.id]
    assert run.num_losses == 3
    assert all(run.outputs[request.id] == expected_output(request) for request in others)
    assert_idle(run.scheduler)


def test_a_suspect_is_not_blamed_for_the_image_of_one_that_has_left():
    run = Poisoned(random.Random(0))
    culprit, other = run.add(make_request(POISON)), run.add(make_request(0, max_tokens=9))
    for _ in range(2):
        run.run(stalled=["encoding", "stage"])
        run.lose_workers()
    assert culprit.is_suspect and other.is_suspect
    run.run(stalled=["encoding"])
    run.scheduler.finish(culprit)
    run.run(stalled=["stage"])
    run.run()
    assert (run.errors, run.outputs[other.id]) == ({}, expected_output(other))


def test_a_long_request_outlives_any_number_of_losses_that_are_not_its_doing():
    run = Simulation(random.Random(0), num_pages=200)
    request = run.add(make_request(0, max_tokens=300))
    while not request.is_finished:
        enough = request.num_output_tokens + 20
        while run.step() and (request.num_output_tokens < enough or not request.num_in_flight):
            pass
        run.lose_workers()
    assert run.outputs[request.id] == expected_output(request)


def batch(number, num_tokens):
    return Batch(number, [ScheduledSeq("", [0] * num_tokens, 0, [])], [], [])


def test_a_deadline_grows_with_the_work_and_with_what_is_ahead_of_it():
    clock = Watchdog(
        TimeBudget(60, per_token=1, per_token_pair=0.1, per_image_embedding=2), has_drafter=True
    )
    clock.start(EncodeImage(b"a", b"", 500))
    clock.start(batch(0, 10))
    assert (clock.time_left(ENCODER), clock.time_left(DRAFTER)) == (60 + 1000, 60 + 10 + 10)
    clock.start(batch(1, 10))
    assert clock.time_left(DRAFTER) == 60 + 20 + 20
    for result in ImageEncoded(b"a"), SamplerOutput(0, []), DraftOutput(0, []), DraftOutput(1, []):
        clock.end(result)
    assert (clock.time_left(ENCODER), clock.time_left(DRAFTER)) == (0, 100)  # a verdict is owed
    clock.end(SamplerOutput(1, []))
    assert clock.time_left(DRAFTER) == 0


def test_only_work_that_is_overdue_is_a_stall(monkeypatch):
    monkeypatch.setattr(deadlines, "_TICK_S", 0.001)
    clock = Watchdog(TimeBudget(0.005), has_drafter=False)

    async def run():
        watch = asyncio.create_task(clock.watch())
        await asyncio.sleep(0.05)  # an idle gap
        clock.start(batch(0, 1))
        await asyncio.sleep(0)
        assert not watch.done()
        await asyncio.wait_for(watch, 30)

    with pytest.raises(WorkerLostError, match="a batch is overdue"):
        asyncio.run(run())
