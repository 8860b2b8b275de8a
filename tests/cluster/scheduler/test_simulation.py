"""The scheduler under random arrivals, aborts, losses and message orders, and short of memory."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from eyrie.cluster.scheduler.config import CacheGroup, SchedulerConfig
from eyrie.cluster.scheduler.draft_length import DraftLengthController
from tests.kit.marks import slow
from tests.kit.rig import assert_idle
from tests.kit.simulation import (
    BROKEN,
    IMAGE_BYTES,
    IMAGE_ROWS,
    Simulation,
    expected_output,
    make_request,
)

FULL, WINDOW, BLOCK = CacheGroup(), CacheGroup(window=3), CacheGroup(block=4)
CACHE_GROUPS = [(FULL,)] * 4 + [(WINDOW,), (BLOCK,), (FULL, WINDOW), (WINDOW, BLOCK, FULL)]


def random_request(chance):
    parts = chance.choices([0, 1, b"A", b"B", b"C", BROKEN], [20, 8, 4, 2, 2, 0.3], k=7)
    stop = [2] if chance.random() < 0.3 else []
    return make_request(*parts[: chance.randint(1, 7)], max_tokens=chance.randint(1, 16), stop=stop)


def simulate(seed):
    chance = random.Random(seed)
    requests = [random_request(chance) for _ in range(12)]
    page_size = chance.choice([1, 2, 3])
    budget, groups = chance.choice([1, 3, 8, 32]), chance.choice(CACHE_GROUPS)
    longest = max(request.num_prompt_tokens + request.max_tokens for request in requests)
    drafter = chance.choice([None, "text", "images", "images"])
    lookahead = chance.choice([1, 1, 2, 3, 7]) if drafter else 1
    # The least that is not refused: an image's last token can look ahead to this many others.
    num_images = 1 + (lookahead + IMAGE_ROWS - 1) // (IMAGE_ROWS + 1)
    needs = {
        "cache_groups": groups,
        "lookahead": lookahead,
        "min_draft_slots": chance.choice([0, 0, 6]) if drafter else 0,
        "whole_image_tokens": chance.choice([0, 0, IMAGE_ROWS]),
        "max_copy_length": chance.choice([0, 8]),
        "num_states": chance.choice([0, 0, 0, 1, 2, 5, 40]),
    }
    config = SchedulerConfig(0, page_size, 0, 0, budget, 3, **needs)
    simulation = Simulation(
        chance,
        page_size=page_size,
        num_pages=config.pages_needed(longest) + chance.choice([0, 2, 20]),
        max_num_batched_tokens=budget,
        max_num_seqs=chance.choice([2, 8]),
        num_devices=chance.randint(1, 4),
        drafter=drafter,
        encoder_cache_bytes=num_images * IMAGE_BYTES,
        num_encoders=chance.choice([1, 1, 2, 3]),
        **needs,
    )
    if simulation.drafter and chance.random() < 0.5:
        simulation.scheduler.draft_length_controller = SimpleNamespace(
            choose=lambda _, max_length: chance.choice([0, 0, 1, 3]),
            observe=DraftLengthController(3).observe,
            is_between_trials=seed % 2 == 0,
        )
    aborted, loss_rate = set(), chance.choice([0, 0.1, 0.7])
    for number, request in enumerate(requests, 1):
        request.priority = number * seed % 3  # all equal in a third of the runs
        simulation.add(request)
        for _ in range(chance.choice([0, 0, 3, 30])):
            simulation.step()
        if chance.random() < 0.25:
            victim = chance.choice(requests[:number])
            aborted.add(victim)
            simulation.scheduler.finish(victim)
        if chance.random() < loss_rate:
            simulation.lose_workers()
    simulation.run()

    assert_idle(simulation.scheduler)
    for request in requests:
        actual, expected = simulation.outputs[request.id], expected_output(request)
        is_blamed = "worker was lost" in str(simulation.errors.get(request.id))
        if request in aborted or is_blamed:
            assert actual == expected[: len(actual)]
        elif any(image.digest == BROKEN for image in request.images):
            assert (actual, request.id in simulation.errors) == ([], True)
        else:
            assert actual == expected
    counts = {k: v for k, v in vars(simulation.scheduler.stats).items() if isinstance(v, int)}
    steps = [seq.state for batch in simulation.batches for seq in batch.seqs if seq.state]
    return counts | {
        "deferrals": sum(batch.defers_drafter for batch in simulation.batches),
        "errors": len(simulation.errors),
        "hits on checkpoints": sum(step.source != step.slot for step in steps),
        "checkpoints in replays": sum(bool(s.num_replayed and s.checkpoints) for s in steps),
    }


@pytest.mark.parametrize("seeds", [range(200), slow(range(200, 1000))], ids=str)
def test_every_run_finishes_with_the_right_text_and_leaks_nothing(seeds):
    totals = Counter()
    for seed in seeds:
        try:
            totals.update(simulate(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    # The runs must reach the hard paths, or they show nothing about them.
    assert all(total > len(seeds) / 12 for total in totals.values()), totals
