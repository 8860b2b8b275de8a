"""From settings to a pipeline that is ready to serve, on the GPUs that Ray has or on the CPU."""

import asyncio
import logging
from typing import NamedTuple

from eyrie.actors.blueprint import Blueprint
from eyrie.actors.ray_pipeline import RayPipeline
from eyrie.actors.ray_placement import Seating, count_gpus
from eyrie.cluster.cards import check_weights_fit
from eyrie.cluster.errors import UnusableCardError
from eyrie.cluster.rehearsal import rehearse
from eyrie.cluster.settings import Settings
from eyrie.models.placement import PADDED_SIZES

logger = logging.getLogger(__name__)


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
    logger.warning(notice)
    blueprint = await asyncio.to_thread(Blueprint.draw, settings)
    return (await start_pipeline(blueprint, settings))._replace(notice=notice)


async def start_pipeline(blueprint: Blueprint, settings: Settings) -> Launch:
    pipeline = RayPipeline(blueprint, await Seating.reserve(blueprint.cards))
    try:
        await pipeline.settle()
        if blueprint.cards:
            return Launch(pipeline, await _load_on_cards(pipeline, blueprint, settings))
        await pipeline.load()
        pipeline.resume()
        return Launch(pipeline, blueprint)
    except BaseException:
        pipeline.close()
        raise


async def _load_on_cards(
    pipeline: RayPipeline, blueprint: Blueprint, settings: Settings
) -> Blueprint:
    """Workers begin with one KV page. What their largest steps leave over then becomes the pool."""
    for card in await pipeline.measure():
        check_weights_fit(card, sum(map(blueprint.weight_bytes, card.workers)), settings)
    await pipeline.load()
    pipeline.resume()
    await rehearse(pipeline, blueprint.limits, PADDED_SIZES)
    pipeline.halt()
    blueprint = blueprint.fitted_to(await pipeline.measure(), settings)
    await pipeline.resize_kv(blueprint.limits.num_pages)
    pipeline.resume()
    await rehearse(pipeline, blueprint.limits, PADDED_SIZES)  # the graphs went with the old pool
    return blueprint
