from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from eyrie.models.rope import mrope_positions

SIDES = st.integers(1, 4)
TIMES = st.lists(st.integers(0, 9), max_size=3).map(sorted)  # none for an image


@given(st.lists(st.tuples(st.integers(0, 3), SIDES, SIDES, TIMES), max_size=4), st.data())
def test_any_span_has_the_positions_of_a_walk_through_the_whole_prompt(images, data):
    walk, grids = [], []

    def after():
        return max(map(max, walk), default=-1) + 1

    for num_words, height, width, times in [*images, (5, 0, 0, [])]:
        walk += [[at] * 3 for at in range(after(), after() + num_words)]
        grids.append((len(walk), height, width, *times))
        at = after()
        cells = product(times or [0], range(height), range(width))
        walk += [[at + offset for offset in cell] for cell in cells]
    start = data.draw(st.integers(0, len(walk) - 1))
    end = data.draw(st.integers(start + 1, len(walk)))
    expected = [[index, *walk[index]] for index in range(start, end)]
    assert mrope_positions(start, end, grids[:-1]).tolist() == expected
