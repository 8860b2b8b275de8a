"""Qwen3-8B with `--tensor-parallel-size 2`, whose CUDA graphs hold NCCL's all-reduces."""

from collections.abc import Callable
from dataclasses import replace

from eyrie.actors.factory import load_worker
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.transport.links import Links
from eyrie.actors.transport.shard_group import ShardGroup
from eyrie.actors.worker import Tensors
from eyrie.cluster.messages import Halt, Message
from eyrie.cluster.topology import FIRST_STAGE, Address
from gpu_checks.bench import Bench
from gpu_checks.comparison import NUM_LAYERS, Comparison
from gpu_checks.linking import open_links, until_halted
from gpu_checks.random_models import make_plan, qwen3_8b
from gpu_checks.workloads import Stepper, short_workloads, with_room_for_streams

_FOLLOWER = FIRST_STAGE._replace(shard=1)


def run(bench: Bench) -> None:
    has_own_gpu, address = bench.take_own_gpu(), FIRST_STAGE._replace(shard=bench.rank)
    config, workloads = qwen3_8b(bench, NUM_LAYERS), short_workloads(bench.sizes)
    plan = make_plan(bench, config, tensor_parallel_size=2)

    def compare(stepper: Stepper) -> None:
        comparison = Comparison(bench, replace(plan, num_shards=1), config, workloads)
        comparison.check("two shards", stepper)

    with open_links(bench, address, ()) as links:
        group = ShardGroup(address, 2, bench.device)
        group.join(bench.gather(links.endpoint)[0])
        _run_shard(bench, plan, links, group, compare)
        bench.free_memory()  # a group cannot end before the graphs that use it
        if has_own_gpu:
            whole = make_plan(bench, qwen3_8b(bench), tensor_parallel_size=2)
            _run_shard(bench, whole, links, group, lambda stepper: stepper.time(workloads))
            bench.free_memory()


def _run_shard(
    bench: Bench,
    plan: PipelinePlan,
    links: Links,
    group: ShardGroup,
    lead: Callable[[Stepper], object],
) -> None:
    def send(to: Address, message: Message, tensors: Tensors) -> None:
        if to == _FOLLOWER:
            links.send(to, message, tensors)

    plan, address = with_room_for_streams(plan, bench.sizes), FIRST_STAGE._replace(shard=bench.rank)
    stage, _ = load_worker(plan, address, "here", send, lambda job: job(), group)
    if address == _FOLLOWER:
        for received in until_halted(links):
            stage.handle(*received)
    else:
        lead(Stepper(bench, plan, stage))
        links.send(_FOLLOWER, Halt(), {})


PROCESSES = [run, run]
