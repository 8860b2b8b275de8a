from hypothesis import given
from hypothesis import strategies as st

from eyrie.cluster.scheduler.ngram import NgramProposer


def by_brute_force(tokens, count):
    def matched(end):
        lengths = range(1, min(end, 16) + 1)
        return max((n for n in lengths if tokens[end - n : end] == tokens[-n:]), default=0)

    length, source = max(((matched(end), end) for end in range(len(tokens))), default=(0, 0))
    if length < 3:
        return []
    grown = list(tokens)
    for offset in range(count):
        grown.append(grown[source + offset])
    return grown[len(tokens) :]


@given(st.lists(st.sampled_from([0, 0xD800, 262_143]), min_size=1, max_size=60), st.integers(0, 5))
def test_drafts_continue_the_latest_longest_match_as_the_sequence_grows(tokens, count):
    proposer = NgramProposer()
    for end in range(1, len(tokens) + 1, 2):
        assert proposer.propose(tokens[:end], count) == by_brute_force(tokens[:end], count)
