"""The Ray Serve application. One replica is a front end, a coordinator and their own workers."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from eyrie.cluster import heap
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import EyrieError
from eyrie.cluster.settings import NO_DRAFTER, Settings
from eyrie.cluster.topology import WorkerInfo
from eyrie.deploy.banner import Summary
from eyrie.deploy.replies import Reply
from eyrie.deploy.schema import ChatBody

# Serve's own default of 5 would cap the batch. Requests beyond `max_num_seqs` wait in our queue.
_MAX_WAITING_REQUESTS = 1024
_ENVIRONMENT = {
    # Nothing here blocks the loop, and a second thread would cost every token a hop.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # a log is no terminal
}


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        heap.begin_loading()
        # Imported here, so that a program which only builds the application needs no torch.
        from eyrie.actors.ray_launch import launch
        from eyrie.deploy.admission import Admission
        from eyrie.deploy.engine import Engine
        from eyrie.deploy.routes import build_routes

        pipeline, blueprint, notice = await launch(settings)
        self._coordinator = Coordinator(pipeline, blueprint.limits)
        admission = await asyncio.to_thread(Admission, settings, blueprint)
        self._engine = Engine(admission, self._coordinator)
        plan = blueprint.drafter
        drafter = (plan.name, plan.boundaries) if plan else None
        self._summary = Summary(
            pipeline.workers, blueprint.limits, blueprint.max_model_len, drafter, notice
        )
        replica = serve.get_replica_context().replica_id.unique_id
        self._routes = build_routes(self._engine, settings, replica)
        heap.end_loading()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._routes

    async def chat(self, body: dict[str, Any]) -> AsyncGenerator[Reply | EyrieError, None]:
        """What `eyrie.Client` calls. An error is yielded: raised, Ray would bury it in a trace."""
        try:
            job = await self._engine.admit(ChatBody.parse(body))
            async with aclosing(self._engine.stream(job)) as pieces:
                async for piece in pieces:
                    yield piece
        except EyrieError as error:
            yield error

    async def workers(self) -> Sequence[WorkerInfo]:
        return self._coordinator.workers

    async def summarise(self) -> Summary:
        return self._summary

    async def check_health(self) -> None:
        """Serve replaces the replica once this keeps failing."""
        self._coordinator.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_coordinator"):
            self._coordinator.close()


def build_app(config: Mapping[str, Any] | None = None) -> serve.Application:
    """The application for `serve.run`, or for the `import_path` of a Serve config.

    `config` takes the flags of `eyrie serve` as keys, such as `model` and `max_num_seqs`. Where
    to listen is Serve's business here, so `host`, `port` and `ray_address` have no effect.
    """
    return bind_replica(Settings.parse(config or {}))


def bind_replica(settings: Settings) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Eyrie",
        max_ongoing_requests=settings.max_num_seqs + _MAX_WAITING_REQUESTS,
        max_constructor_retry_count=1,
        health_check_period_s=2,
        ray_actor_options={
            "num_cpus": 0,
            "runtime_env": {"env_vars": _ENVIRONMENT},
        },
    )
    application: serve.Application = deployment.bind(_with_absolute_paths(settings))
    return application


def _with_absolute_paths(settings: Settings) -> Settings:
    """A replica may start in another working folder."""
    names = {"model": settings.model, "drafter": settings.drafter_name}
    folders = {
        field: str(Path(name).resolve())
        for field, name in names.items()
        if name and name != NO_DRAFTER and Path(name).is_dir()
    }
    return settings.model_copy(update=folders | {"served_model_name": settings.api_name})
