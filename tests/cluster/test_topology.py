from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from eyrie.cluster.topology import balance_stages, split_layers


@given(st.lists(st.integers(1, 20), min_size=1, max_size=9), st.data())
def test_no_other_split_has_cheaper_stages(costs, data):
    def dearest_first(stages):
        return sorted((sum(costs[layer] for layer in stage) for stage in stages), reverse=True)

    last_cut, num_layers = data.draw(st.integers(0, len(costs) - 1)), len(costs)
    count = data.draw(st.integers(1, last_cut + 1))
    stages = split_layers(num_layers, balance_stages(costs, count, last_cut), last_cut)
    assert [layer for stage in stages for layer in stage] == list(range(num_layers))
    every_split = (
        [range(*edges) for edges in pairwise([0, *cuts, num_layers])]
        for cuts in combinations(range(1, last_cut + 1), count - 1)
    )
    assert dearest_first(stages) == min(map(dearest_first, every_split))
