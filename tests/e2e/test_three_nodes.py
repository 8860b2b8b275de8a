import pytest

from tests.e2e import three_nodes
from tests.kit.machines import obstacle

pytestmark = [pytest.mark.slow, pytest.mark.ray]


def test_ray_up_serves_on_three_nodes_through_the_loss_of_one_and_ray_down_ends_it():
    if reason := obstacle():
        pytest.skip(reason)
    three_nodes.main()
