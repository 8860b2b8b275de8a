"""What a model with recurrent layers gets from the prefix cache."""

import random

import pytest

from tests.kit.rig import assert_idle
from tests.kit.simulation import Simulation, expected_output, make_request

PAGE = 8


def hybrid(num_states=16, **changes):
    settings = {"page_size": PAGE, "num_pages": 128, "drafter": "images"} | changes
    return Simulation(random.Random(0), num_states=num_states, **settings)


def text(length, seed=0):
    return random.Random(seed).choices(range(10, 99), k=length)


def run(simulation, *requests):
    for request in requests:
        simulation.add(request)
    simulation.run()
    assert_idle(simulation.scheduler)
    assert all(simulation.outputs[request.id] == expected_output(request) for request in requests)
    return requests[-1]


@pytest.mark.parametrize("num_states", [4, 16])
@pytest.mark.parametrize("answer_length", [1, 7, 8, 9, 50])
def test_a_follow_up_recomputes_less_than_two_pages_of_its_history(answer_length, num_states):
    for prompt_length in range(30, 30 + PAGE):
        simulation = hybrid(num_states)
        first = run(simulation, make_request(*text(prompt_length), max_tokens=answer_length))
        second = run(simulation, make_request(*first.token_ids, *text(5, seed=1)))
        assert len(first.token_ids) - second.num_cached_tokens < 2 * PAGE


def test_so_does_one_whose_template_drops_the_answers_opening_and_its_reasoning():
    for prompt_length in range(30, 30 + PAGE):
        simulation, history = hybrid(), text(prompt_length)
        run(simulation, make_request(*history, 3, 4, 5, 6, max_tokens=200))
        second = run(simulation, make_request(*history, *text(20, seed=1)))
        assert len(history) - second.num_cached_tokens < 2 * PAGE


def test_a_long_answer_evicts_no_other_requests_checkpoints():
    simulation = hybrid(num_states=8)
    first = run(simulation, make_request(*text(40)))
    run(simulation, make_request(*text(40, seed=1), max_tokens=300))
    assert run(simulation, make_request(*first.token_ids, 3)).num_cached_tokens >= 4 * PAGE


def test_another_question_about_an_image_starts_near_the_images_end():
    simulation = hybrid()
    run(simulation, make_request(*text(30), b"A", *text(40, seed=1)))
    second = run(simulation, make_request(*text(30), b"A", *text(40, seed=2)))
    assert second.num_cached_tokens == 4 * PAGE


def test_a_system_prompt_is_reused_once_two_requests_have_parted_after_it():
    simulation = hybrid()
    requests = [make_request(*text(33), *text(40, seed)) for seed in (1, 2, 3)]
    assert [run(simulation, each).num_cached_tokens for each in requests] == [0, 0, 4 * PAGE]


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    requests = [make_request(*text(33), *text(40, seed)) for seed in (1, 2, 3)]
    run(hybrid(), *requests)
    assert [request.num_cached_tokens for request in requests] == [0, 4 * PAGE, 4 * PAGE]


def test_no_more_requests_run_than_there_are_states():
    simulation = hybrid(num_states=2, max_num_batched_tokens=64)
    run(simulation, *(make_request(*text(3, seed), max_tokens=20) for seed in range(5)))
    assert max(len(batch.seqs) for batch in simulation.batches) == 2


def test_nothing_is_copied_without_prefix_caching():
    simulation = hybrid(enable_prefix_caching=False)
    run(simulation, make_request(*text(40), max_tokens=40))
    assert not any(seq.state.checkpoints for batch in simulation.batches for seq in batch.seqs)
