"""Asks a deployment's other replicas for their status. A Serve handle reaches only one of them."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

if TYPE_CHECKING:
    from eyrie.deploy.status import Status

_PATIENCE_S = 1.5


async def ask_peers() -> list["Status"]:
    """One that is still loading, or does not answer in time, is left out."""
    actors = await asyncio.to_thread(_find_peers)
    answers = [asyncio.wait_for(actor.__ray_call__.remote(_tell), _PATIENCE_S) for actor in actors]
    statuses = await asyncio.gather(*answers, return_exceptions=True)
    return [status for status in statuses if status and not isinstance(status, BaseException)]


def _find_peers() -> list[Any]:
    """A replica's actor is named for its application, its deployment and then its own id."""
    own = serve.get_replica_context().replica_id
    own_name = own.to_full_id_str()
    prefix, peers = own_name.removesuffix(own.unique_id), []
    for name in ray.util.list_named_actors():
        if name.startswith(prefix) and name != own_name:
            with suppress(ValueError):  # it has just gone
                peers.append(ray.get_actor(name))
    return peers


def _tell(_: object) -> "Status | None":
    replica: Any = serve.get_replica_context().servable_object
    return replica.status() if replica else None
