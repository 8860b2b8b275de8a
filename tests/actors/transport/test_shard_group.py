import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from eyrie.actors.transport.shard_group import ShardGroup, ShardLostError
from eyrie.cluster.endpoints import LinkEndpoint, Location
from eyrie.cluster.topology import Address
from eyrie.models.sharding import Sharding

NODE = Location("here", host="127.0.0.2")  # stands for the node's address in the cluster


def on_every_shard(job, groups):
    with ThreadPoolExecutor(len(groups)) as threads:
        return list(threads.map(job, range(len(groups)), groups))


def join(count, folder):
    groups = [ShardGroup(Address("stage", 0, n), count, torch.device("cpu")) for n in range(count)]
    on_every_shard(lambda _, group: group.join(LinkEndpoint(NODE, folder)), groups)
    return groups


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gloo_sums_gathers_and_broadcasts_on_loopback_alone(tmp_path, dtype):
    whole, before = torch.arange(2 * 50, dtype=dtype).view(2, 50), listening()

    @torch.inference_mode()
    def step(rank, group):
        sharding = Sharding(rank, 3, group)
        own = sharding.features(50).take(whole, 1)
        total = sharding.sum(torch.full([2], rank + 1, dtype=dtype))
        return total, sharding.gather(own, 50), sharding.broadcast(whole + rank)

    groups = join(3, tmp_path)
    assert {address.ip for address in listening() - before} == {"127.0.0.1"}
    for total, gathered, broadcast in on_every_shard(step, groups):
        assert total.tolist() == [6, 6]
        assert torch.equal(gathered, whole) and torch.equal(broadcast, whole)


def test_a_shard_that_is_gone_ends_the_others_sum(tmp_path):
    survivor = join(2, tmp_path)[0]
    gc.collect()
    with pytest.raises(ShardLostError, match="it lost another shard"):
        survivor.all_reduce(torch.ones(4))
