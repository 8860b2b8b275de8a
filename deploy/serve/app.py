"""The Ray Serve application. One replica is a front end, a coordinator and their own workers."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from ray import serve
from ray.serve.config import AutoscalingConfig, BackpressureConfig
from starlette.types import ASGIApp

from eyrie.actors import process
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import RETRY_AFTER_S, EyrieError, StartupError, describe_invalid
from eyrie.cluster.settings import NO_DRAFTER, Settings
from eyrie.deploy.api.protocol.bodies import ChatBody, DetokenizeBody, TokenizeBody
from eyrie.deploy.api.protocol.parsing import BodyT
from eyrie.deploy.engine.memory_budget import Reservation
from eyrie.deploy.engine.replies import Reply
from eyrie.deploy.engine.request import GenerateRequest
from eyrie.deploy.log_lines import log_to_stdout
from eyrie.deploy.serve.patches import patch_replica
from eyrie.deploy.serve.peers import ask_peers, find_peers
from eyrie.deploy.serve.summary import Summary, describe_exposure

if TYPE_CHECKING:
    from eyrie.deploy.engine.engine import Read
    from eyrie.deploy.engine.status import ReplicaStatus

# Serve must let in more requests than our own queue holds, so that a 429 and /health get through.
_SPARE_PLACES = 256
_ENVIRONMENT = {
    # Nothing here blocks the loop, and a second thread would cost every token a hop.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # a log is no terminal
}


class Replica:
    async def __init__(self, settings: Settings, logs_summary: bool) -> None:  # type: ignore[misc]
        process.begin_loading()
        log_to_stdout(settings.log_level)
        patch_replica()
        host, port = await asyncio.to_thread(find_http_address)
        settings = settings.model_copy(update={"host": host or "127.0.0.1", "port": port})
        # Imported here, so that a program which only builds the application needs no torch.
        from eyrie.actors.ray.launch import launch
        from eyrie.actors.ray.learning import LearningLoop
        from eyrie.deploy.api.routes import build_routes
        from eyrie.deploy.engine.engine import Engine
        from eyrie.deploy.engine.inputs import InputProcessor
        from eyrie.models.learning.plan import LearningPlan

        # A peer may be draining, and still hold the bundles that we need.
        if await asyncio.to_thread(find_peers):
            timeout_s = settings.placement_timeout + settings.drain_timeout
            settings = settings.model_copy(update={"placement_timeout": timeout_s})
        pipeline, plan, notice = await launch(settings)
        try:
            input_processor = await asyncio.to_thread(InputProcessor, settings, plan)
            # Built now, while there is no stream for it to stall.
            vocabulary = await asyncio.to_thread(lambda: input_processor.vocabulary)
        except BaseException:
            pipeline.close()
            raise
        time_budget = plan.time_budget(settings.stall_timeout)
        self._coordinator = Coordinator(
            pipeline, plan.scheduler_config, time_budget, vocabulary.compile
        )
        self._engine = Engine(input_processor, self._coordinator)
        drafter_plan = plan.drafter
        if isinstance(drafter_plan, LearningPlan):
            learning = LearningLoop(drafter_plan, pipeline, settings, self._coordinator)
            await learning.start()
            self._learning = learning
        drafter = (drafter_plan.name, drafter_plan.aux_layer_ids) if drafter_plan else None
        remarks = notice, plan.target.adapter_notice, describe_exposure(settings)
        notices = [text for text in (*remarks, *(a.notice for a in plan.target.adapters)) if text]
        adapters = [adapter.describe() for adapter in plan.target.adapters]
        self._summary = Summary(
            pipeline.workers, plan.scheduler_config, plan.max_model_len, drafter, notices, adapters
        )
        if logs_summary:
            self._summary.log(settings)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._routes = build_routes(self._engine, settings, self._id, ask_peers)
        process.end_loading()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._routes

    async def chat(self, body: dict[str, Any]) -> AsyncGenerator[Reply | EyrieError, None]:
        """`eyrie.Client` calls this.

        Errors are yielded, since Ray would bury a raised one in a trace.
        """
        body["stream"] = True

        async def read(reservation: Reservation) -> GenerateRequest:
            return (await _body_of(body, ChatBody)(reservation)).to_request()

        try:
            with self._engine.request_logger.tracking("Client.chat"):
                processor = await self._engine.admit(read)
            async with aclosing(self._engine.stream(processor)) as outputs:
                async for output in outputs:
                    yield Reply.of(output)
        except EyrieError as error:
            yield error

    async def tokenize(self, body: dict[str, Any]) -> AsyncGenerator[list[int] | EyrieError, None]:
        try:
            with self._engine.request_logger.tracking("Client.tokenize"):
                async with self._engine.receiving(_body_of(body, TokenizeBody)) as (parsed, held):
                    token_ids = await self._engine.input_processor.tokenize(
                        parsed.to_request(), held.grow
                    )
            yield token_ids
        except EyrieError as error:
            yield error

    async def detokenize(self, body: dict[str, Any]) -> AsyncGenerator[str | EyrieError, None]:
        try:
            with self._engine.request_logger.tracking("Client.detokenize"):
                async with self._engine.receiving(_body_of(body, DetokenizeBody)) as (parsed, _):
                    text = await self._engine.input_processor.detokenize(
                        parsed.tokens, parsed.model
                    )
            yield text
        except EyrieError as error:
            yield error

    async def summarise(self) -> Summary:
        return self._summary

    def status(self) -> "ReplicaStatus":
        from eyrie.deploy.engine.status import ReplicaStatus

        return ReplicaStatus.of(self._engine, self._id)

    async def check_health(self) -> None:
        """Fails once recovery has given up. Serve then replaces the replica."""
        self._coordinator.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_learning"):
            self._learning.close()
        if hasattr(self, "_coordinator"):
            self._coordinator.close()


def _body_of(fields: dict[str, Any], kind: type[BodyT]) -> "Read[BodyT]":
    async def read(reservation: Reservation) -> BodyT:
        try:
            reservation.grow(len(pickle.dumps(fields)))
            return kind.parse(fields)
        finally:
            fields.clear()  # Serve keeps a call's arguments until it ends

    return read


def build_app(config: Mapping[str, Any] | None = None) -> serve.Application:
    """The application for `serve.run`, or for the `import_path` of a Serve config.

    `config` takes the flags of `eyrie serve` as keys, such as `model` and `max_num_seqs`. Where
    to listen is Serve's business here, so `host`, `port` and `ray_address` have no effect.
    """
    return bind_replica(Settings.parse(config or {}))


def bind_replica(
    settings: Settings, py_executable: str | None = None, logs_summary: bool = True
) -> serve.Application:
    """The workers inherit `py_executable`, the command that Ray runs in place of Python.

    `logs_summary` is off where the replica's log and the banner go to one terminal.
    """
    runtime_env: dict[str, Any] = {"env_vars": _ENVIRONMENT}
    if py_executable:
        runtime_env["py_executable"] = py_executable
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Eyrie",
        **_scaling(settings),
        max_ongoing_requests=settings.max_open_requests + _SPARE_PLACES,
        max_queued_requests=settings.max_open_requests + _SPARE_PLACES,  # while no replica is up
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=RETRY_AFTER_S),
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        health_check_timeout_s=10,
        max_constructor_retry_count=1,
        health_check_period_s=2,
        ray_actor_options={"num_cpus": 0, "runtime_env": runtime_env},
    )
    application: serve.Application = deployment.bind(_with_absolute_paths(settings), logs_summary)
    return application


def _scaling(settings: Settings) -> dict[str, Any]:
    if (wanted := settings.autoscaling_config) is None:
        return {"num_replicas": settings.num_replicas or 1}
    if unknown := wanted.keys() - AutoscalingConfig.model_fields.keys():
        raise StartupError(f"invalid setting: autoscaling_config.{min(unknown)}: not a known name")
    # Serve's own target of 2 requests would leave batches nearly empty.
    config = {"target_ongoing_requests": max(1, settings.max_num_seqs // 2)} | wanted
    try:
        return {"autoscaling_config": AutoscalingConfig(**config)}
    except ValidationError as error:
        reason = describe_invalid(error)
        raise StartupError(f"invalid setting: autoscaling_config: {reason}") from None


def find_http_address() -> tuple[str | None, int]:
    """The address that Serve's proxies listen on, which whoever first started Serve chose."""
    client = serve.context._get_global_client()
    assert client is not None
    return client.http_config.host, client.http_config.port


def _with_absolute_paths(settings: Settings) -> Settings:
    """A replica may start in another working folder."""
    names = {"model": settings.model, "drafter": settings.drafter_name}
    folders = {
        field: str(Path(name).resolve())
        for field, name in names.items()
        if name and name != NO_DRAFTER and Path(name).is_dir()
    }
    if settings.learn_drafter:  # it may not exist yet
        folders["learn_drafter"] = str(Path(settings.learn_drafter).expanduser().resolve())
    adapters = [
        each.model_copy(update={"path": str(path.resolve())})
        if (path := Path(each.path)).is_dir()
        else each
        for each in settings.lora_modules
    ]
    return settings.model_copy(
        update={**folders, "served_model_name": settings.api_names, "lora_modules": adapters}
    )
