"""From settings to a pipeline that is ready to serve, on the GPUs that Ray has or on the CPU."""

import asyncio
from typing import NamedTuple

from eyrie.actors.cpu_memory import fit_caches
from eyrie.actors.plan import Blueprint
from eyrie.actors.ray.pipeline import RayPipeline
from eyrie.actors.ray.placement import Seating, choose_seats, count_gpus
from eyrie.cluster.errors import UnusableCardError
from eyrie.cluster.gpu_memory import check_weights_fit
from eyrie.cluster.settings import Settings


class Launch(NamedTuple):
    pipeline: RayPipeline
    blueprint: Blueprint  # with the KV pool that the pipeline really has
    notice: str | None = None


async def launch(settings: Settings) -> Launch:
    """GPUs that were only found, and not asked for, give way to the CPU if they cannot be used."""
    blueprint = await asyncio.to_thread(Blueprint.draw, settings, settings.gpus_among(count_gpus()))
    try:
        return await start_pipeline(blueprint, settings)
    except UnusableCardError as error:
        if settings.num_gpus:
            raise
        notice = f"Serving on the CPU, since {error}"
    blueprint = await asyncio.to_thread(Blueprint.draw, settings)
    return (await start_pipeline(blueprint, settings))._replace(notice=notice)


async def start_pipeline(blueprint: Blueprint, settings: Settings) -> Launch:
    seats = choose_seats(blueprint.addresses, blueprint.cards, settings)
    pipeline = RayPipeline(blueprint, Seating(seats, settings.placement_timeout))
    try:
        await pipeline.settle()
        load = _load_on_cards if blueprint.cards else _load_on_cpus
        blueprint = await load(pipeline, blueprint, settings)
        await pipeline.refit(blueprint)
        return Launch(pipeline, blueprint)
    except BaseException:
        pipeline.close()
        raise


async def _load_on_cards(
    pipeline: RayPipeline, blueprint: Blueprint, settings: Settings
) -> Blueprint:
    """Workers rehearse on one KV page. What their largest steps leave over becomes the pool."""
    for card in await pipeline.measure():
        check_weights_fit(card, sum(map(blueprint.weight_bytes, card.workers)), settings)
    await pipeline.load()
    return blueprint.fitted_to(await pipeline.measure(), settings)


async def _load_on_cpus(
    pipeline: RayPipeline, blueprint: Blueprint, settings: Settings
) -> Blueprint:
    await pipeline.load()
    hosts = await pipeline.measure_hosts(settings.max_replicas)
    return await asyncio.to_thread(fit_caches, blueprint, hosts, settings)
