"""A program that puts pipelines on a Ray cluster which declares GPUs that it does not have.

It has three nodes: its own without GPUs, one with two and one with one. It prints what it saw.
"""

import asyncio
import json
import os
import signal
import sys
from dataclasses import replace
from functools import partial

import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import StartupError
from eyrie.cluster.placement import gpu_bundles
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import Address
from eyrie.deploy.serve.embedded import private_ray
from eyrie.models.device import DeviceConfig
from eyrie.models.host_memory import Memory

FREE_BYTES = 3_000_000  # of each stand-in GPU's budget
THREE_GPUS = [(Address("stage", rank),) for rank in range(3)]


class StandIn(DeviceConfig):
    """Computes on the CPU, so shared memory stands in for CUDA IPC and Gloo for NCCL."""

    def memory(self):
        return Memory(total_bytes=10**9, used_bytes=9 * 10**8 - FREE_BYTES)


def find_visible_gpus(worker):
    return f"cuda:{os.environ.get('CUDA_VISIBLE_DEVICES')}"


async def serve_on_stand_ins(model, drafter, body, **layout):
    from eyrie.actors.ray.launch import start_pipeline
    from eyrie.deploy.engine.engine import Engine
    from eyrie.deploy.engine.inputs import InputProcessor
    from tests.kit.declared_gpus import StandIn  # by a name that the workers can import
    from tests.kit.rig import reply_to

    sizes = {"max_num_batched_tokens": 16, "encoder_cache_memory_bytes": 10**6}
    settings = Settings(model=model, drafter=drafter, **layout, **sizes)
    plan = PipelinePlan.build(settings, num_gpus=3)
    plan = replace(plan, device_config=StandIn(torch.device("cpu"), torch.float32))
    pipeline, plan, _ = await start_pipeline(plan, settings)
    engine = Engine(InputProcessor(settings, plan), Coordinator(pipeline, plan.scheduler_config))
    answers = await asyncio.gather(*(reply_to(engine, body) for _ in range(3)))
    os.kill(pipeline.workers[2].pid, signal.SIGKILL)
    answers.append(await reply_to(engine, body))
    engine.coordinator._supervisor.cancel()
    await pipeline.measure()  # which halts the workers, so that they answer calls
    handles = map(pipeline.handle_of, plan.addresses)
    visible = [await handle.call("__ray_call__", find_visible_gpus) for handle in handles]
    folders = [endpoint.folder for endpoint in pipeline._endpoints.values()]
    engine.coordinator.close()
    return {
        "places": [(worker.node, worker.device) for worker in pipeline.workers],
        "visible": visible,
        "transports": [worker.link.transport for worker in pipeline.workers if worker.link],
        "answers": [result.token_ids for result in answers],
        "drafts": engine.coordinator.scheduler.stats.draft_tokens,
        "pool_bytes": [plan.scheduler_config.num_pages * plan.page_bytes(c) for c in plan.gpus],
        "restarts": [worker_stats.num_restarts for worker_stats in pipeline.worker_stats.values()],
        "folders_left": [str(folder) for folder in folders if folder.exists()],
    }


async def reserve(gpus):
    from eyrie.actors.ray.placement import WorkerPlacement

    worker_placement = WorkerPlacement(gpu_bundles(gpus, {}), timeout_s=60)
    await worker_placement.wait()
    return worker_placement


async def bundle_on_one_gpu():
    import ray

    from eyrie.actors.ray.worker import find_location
    from eyrie.cluster.topology import DRAFTER, ENCODER, FIRST_STAGE

    @ray.remote
    class Sitter:
        def location(self):
            return find_location()

    gpu = (ENCODER, FIRST_STAGE, DRAFTER)
    worker_placement = await reserve([gpu])
    actors = [Sitter.options(**worker_placement.options(address)).remote() for address in gpu]
    locations = await asyncio.gather(*(actor.location.remote() for actor in actors))
    worker_placement.release()
    return locations


async def kill_the_holder_of_every_gpu():
    """It is detached, as a Serve replica is. Returns whether its GPUs could be had again."""
    import ray

    @ray.remote(num_cpus=0, lifetime="detached")
    class Holder:
        async def hold(self):
            self.worker_placement = await reserve(THREE_GPUS)

    holder = Holder.remote()
    await holder.hold.remote()
    ray.kill(holder)
    (worker_placement := await reserve(THREE_GPUS)).release()
    return len(worker_placement._places) == 3


async def count_nodes_of_a_sharded_replica(cluster):
    """On two more nodes, each of which could hold all of it."""
    from eyrie.actors.ray.placement import _look_up
    from eyrie.cluster.topology import DRAFTER

    nodes = [cluster.add_node(num_gpus=8) for _ in range(2)]
    try:
        shards = [(Address("stage", rank, shard),) for rank in range(2) for shard in range(3)]
        worker_placement = await reserve([*shards, (DRAFTER,)])
        tables = [await _look_up(group) for group in worker_placement._groups]
        worker_placement.release()
        return len({node for table in tables for node in table["bundles_to_node_id"].values()})
    finally:
        for node in nodes:
            node.kill_all_processes(check_alive=False, wait=True)


async def launch_without_cuda(model, **values):
    from eyrie.actors.ray.launch import launch

    try:
        pipeline, _, notice = await launch(Settings(model=model, **values))
    except StartupError as error:
        return str(error)
    pipeline.close()
    return notice, [worker.device for worker in pipeline.workers]


async def observe(vision_model, text_model, drafter, body):
    four = {"num_gpus": 4, "pipeline_parallel_size": 4, "placement_timeout": 1}
    pinned = {"num_gpus": 0, "worker_resources": {"stage": "big"}, "placement_timeout": 1}
    serve = partial(serve_on_stand_ins, vision_model, drafter, json.loads(body))
    apart = {"num_gpus": 4, "tensor_parallel_size": 4, "placement_timeout": 1}
    return {
        "one GPU": await bundle_on_one_gpu(),
        "three GPUs": await serve(stage_layers="1,3,4"),
        "two shards": await serve(tensor_parallel_size=2),
        "freed": await kill_the_holder_of_every_gpu(),
        "found": await launch_without_cuda(text_model),
        "asked for": await launch_without_cuda(text_model, num_gpus=1),
        "too many": await launch_without_cuda(text_model, **four),
        "no such node": await launch_without_cuda(text_model, **apart),
        "unpinnable": await launch_without_cuda(text_model, **pinned),
    }


if __name__ == "__main__":
    with private_ray():  # which keeps the head off the network
        import ray.cluster_utils

        cluster = ray.cluster_utils.Cluster()
        cluster.head_node = ray._private.worker._global_node
        nodes = [cluster.add_node(num_gpus=count, wait=False) for count in (1, 2)]
        try:
            seen = asyncio.run(observe(*sys.argv[1:]))
            seen["nodes of shards"] = asyncio.run(count_nodes_of_a_sharded_replica(cluster))
        finally:
            for node in nodes:
                node.kill_all_processes(check_alive=False, wait=True)
    print(json.dumps(seen))
