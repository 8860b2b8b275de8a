"""Starts a pipeline from the settings, on the GPUs that Ray has or on the CPU."""

import asyncio
from typing import NamedTuple

from eyrie.actors.cpu_memory import fit_caches
from eyrie.actors.gpu_caches import fit_encoders, fit_to_gpus
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.ray.pipeline import RayPipeline
from eyrie.actors.ray.placement import WorkerPlacement, choose_bundles, count_gpus
from eyrie.cluster.errors import UnusableGpuError
from eyrie.cluster.gpu_memory import check_weights_fit
from eyrie.cluster.settings import Settings


class Launch(NamedTuple):
    pipeline: RayPipeline
    plan: PipelinePlan  # with the cache sizes that the pipeline really has
    notice: str | None = None


async def launch(settings: Settings) -> Launch:
    """If GPUs were detected but not asked for, and cannot be used, this falls back to the CPU."""
    plan = await asyncio.to_thread(PipelinePlan.build, settings, settings.gpus_among(count_gpus()))
    try:
        return await start_pipeline(plan, settings)
    except UnusableGpuError as error:
        if settings.num_gpus:
            raise
        notice = f"Serving on the CPU, since {error}"
    plan = await asyncio.to_thread(PipelinePlan.build, settings)
    return (await start_pipeline(plan, settings))._replace(notice=notice)


async def start_pipeline(plan: PipelinePlan, settings: Settings) -> Launch:
    bundles = choose_bundles(plan.addresses, plan.gpus, settings)
    pipeline = RayPipeline(plan, WorkerPlacement(bundles, settings.placement_timeout))
    try:
        await pipeline.start()
        load = _load_on_gpus if plan.gpus else _load_on_cpus
        plan = await load(pipeline, plan, settings)
        await pipeline.resize_caches(plan)
        return Launch(pipeline, plan)
    except BaseException:
        pipeline.close()
        raise


async def _load_on_gpus(
    pipeline: RayPipeline, plan: PipelinePlan, settings: Settings
) -> PipelinePlan:
    """The workers warm up with one KV page. The memory that is then left becomes the KV cache."""
    model_bytes = plan.weight_bytes(plan.addresses)
    gpus = await pipeline.measure()
    for gpu in gpus:
        check_weights_fit(gpu, plan.weight_bytes(gpu.workers), model_bytes, settings)
    plan = fit_encoders(plan, gpus, settings)
    await pipeline.replan(plan)
    await pipeline.load()
    return fit_to_gpus(plan, await pipeline.measure(), settings)


async def _load_on_cpus(
    pipeline: RayPipeline, plan: PipelinePlan, settings: Settings
) -> PipelinePlan:
    await pipeline.load()
    hosts = await pipeline.measure_hosts(settings.max_replicas)
    return await asyncio.to_thread(fit_caches, plan, hosts, settings)
