"""Asks a deployment's other replicas for their status. A Serve handle reaches only one of them."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

if TYPE_CHECKING:
    from eyrie.deploy.engine.status import ReplicaStatus

_TIMEOUT_S = 1.5


async def ask_peers() -> list["ReplicaStatus"]:
    """A replica that is still loading, or does not answer in time, is left out."""
    statuses = await asyncio.gather(*map(_ask, await asyncio.to_thread(find_peers)))
    return [status for status in statuses if status]


async def _ask(actor: Any) -> "ReplicaStatus | None":
    status: ReplicaStatus | None = None
    with suppress(TimeoutError, ray.exceptions.RayActorError):
        status = await asyncio.wait_for(actor.__ray_call__.remote(_own_status), _TIMEOUT_S)
    return status


def find_peers() -> list[Any]:
    """A replica's actor is named for its application, its deployment and then its own id."""
    own = serve.get_replica_context().replica_id
    own_name = own.to_full_id_str()
    prefix, peers = own_name.removesuffix(own.unique_id), []
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    for actor in actors:
        if actor["name"].startswith(prefix) and actor["name"] != own_name:
            with suppress(ValueError):  # the replica has just ended
                peers.append(ray.get_actor(**actor))
    return peers


def _own_status(_: object) -> "ReplicaStatus | None":
    replica: Any = serve.get_replica_context().servable_object
    return replica.status() if replica else None
