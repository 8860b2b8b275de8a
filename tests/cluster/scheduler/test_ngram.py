import random

from hypothesis import given
from hypothesis import strategies as st

from eyrie.cluster.scheduler.copy_length import CopyLengthController
from eyrie.cluster.scheduler.ngram import MAX_MATCH, MIN_MATCH, Match, NgramProposer


def matched(tokens, source):
    lengths = range(1, min(source, MAX_MATCH) + 1)
    return max((n for n in lengths if tokens[source - n : source] == tokens[-n:]), default=0)


@given(st.lists(st.sampled_from([0, 1, 262_143]), min_size=1, max_size=34), st.integers(1, 4))
def test_the_match_is_the_longest_as_the_sequence_grows(tokens, stride):
    proposer = NgramProposer()
    for known in (tokens[:end] for end in range(1, len(tokens) + 1, stride)):
        longest = max(matched(known, source) for source in range(len(known)))
        if match := proposer.update(known):
            assert match.source < len(known)
            assert match.length == matched(known, match.source) == longest
        else:
            assert longest < MIN_MATCH


def test_a_match_near_the_end_is_repeated():
    tokens = [9, 1, 2, 1, 2, 1]
    assert NgramProposer().update(tokens).copy(tokens, 5) == [2, 1, 2, 1, 2]


def test_a_copy_keeps_its_place_in_a_table_whose_rows_begin_alike():
    table = [token for row in range(100, 200) for token in (*range(40), row)]
    tokens, proposer = [*table, 7, *table[38:43]], NgramProposer()
    for next_token in table[43:200]:
        assert proposer.update(tokens).copy(tokens, 1) == [next_token]
        tokens.append(next_token)


def test_a_long_prompt_is_indexed_over_its_first_steps():
    tokens, proposer = [*range(30_000), 29_000, 29_001, 29_002], NgramProposer()
    assert [proposer.update(tokens) for _ in range(4)] == [None] * 3 + [Match(3, 29_003)]


def trained(rate):
    """A controller that has seen matches of every length go on at this rate."""
    controller, chance = CopyLengthController(16, step_cost_tokens=4), random.Random(0)
    for length in [3, 4, 8, 16, 32] * 300:
        controller.observe(Match(length, 0), [0, int(chance.random() > rate)], num_seen=1)
    return controller


def test_a_longer_match_is_copied_further():
    controller = CopyLengthController(16, step_cost_tokens=4)
    short, middling, long = (controller.choose(Match(n, 0), 1) for n in (3, 8, 32))
    assert 0 < short < middling < long


def test_copies_that_go_on_reach_the_limit_and_those_that_fail_stop():
    assert trained(0.99).choose(Match(32, 0), num_requests=1) == 16
    assert trained(0.1).choose(Match(32, 0), num_requests=1) == 0


def test_a_full_batch_copies_only_what_is_nearly_certain():
    assert trained(0.6).choose(Match(8, 0), num_requests=1) > 0
    assert trained(0.6).choose(Match(8, 0), num_requests=32) == 0
    assert trained(0.99).choose(Match(32, 0), num_requests=32) > 0
