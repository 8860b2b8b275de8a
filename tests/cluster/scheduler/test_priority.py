import random

from tests.kit.rig import assert_idle
from tests.kit.simulation import Simulation, expected_output, make_request


def add(run, priority, *parts, **options):
    request = make_request(*parts, **options)
    request.priority = priority
    return run.add(request)


def finishing_order(run):
    order = []
    while run.step():
        order += [r for r in run.requests.values() if r.is_finished and r not in order]
    assert_idle(run.scheduler)
    assert all(run.outputs[r.id] == expected_output(r) for r in run.requests.values())
    return order


def test_the_queue_is_ordered_by_priority_and_then_by_arrival():
    run = Simulation(random.Random(0), max_num_seqs=1)
    late, first, second, urgent = (add(run, priority, 0) for priority in (5, 0, 0, -1))
    assert finishing_order(run) == [urgent, first, second, late]


def test_an_older_request_is_preempted_for_a_more_urgent_one():
    run = Simulation(random.Random(0), num_pages=8)
    old = add(run, 1, 0, max_tokens=14)
    while not old.num_output_tokens:
        run.step()
    urgent = add(run, 0, 1, max_tokens=14)
    assert finishing_order(run) == [urgent, old]
    assert run.scheduler.stats.preemptions


def test_an_urgent_request_stays_behind_the_holder_of_a_pin_that_it_awaits():
    run = Simulation(random.Random(0))
    holder = add(run, 1, b"A")
    run.run(stalled=["encoding"])
    urgent = add(run, 0, b"B")
    run.run(stalled=["encoding"])
    assert run.scheduler.running == [holder, urgent]
    assert len(finishing_order(run)) == 2
