"""A replica's part in learning: it feeds the learner, paces it, and takes its promotions.

The replicas that learn in one folder share a learner, and any of them replaces it when it is lost.
Nothing on a request's path waits for it.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from eyrie.actors.ray.handle import ACTOR_ENVIRONMENT, WorkerHandle
from eyrie.actors.ray.learner import EyrieLearner
from eyrie.actors.ray.pipeline import RayPipeline
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import EyrieError, StartupError
from eyrie.cluster.learning import LearnerStatus
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER
from eyrie.models.errors import first_line
from eyrie.models.learning.plan import LearningPlan

logger = logging.getLogger(__name__)

_FEED_S = 2.0  # between transfers of examples. Each Ray call takes time from the model's cores.
_IDLE_POLL_S = 0.05
_START_S = 60.0  # the longest that a replica's start waits for the learner
_RESTART_S, _MAX_RESTART_S = 5.0, 600.0
_ACTOR_CLASS = cast(Any, ray.remote)(EyrieLearner)


class LearningLoop:
    def __init__(
        self,
        plan: LearningPlan,
        pipeline: RayPipeline,
        settings: Settings,
        coordinator: Coordinator,
    ) -> None:
        self._plan, self._pipeline, self._settings = plan, pipeline, settings
        self._coordinator = coordinator
        self._serves_on_gpus = any(worker.device != "cpu" for worker in pipeline.workers)
        self._learner: Any = None
        self._swapped: tuple[WorkerHandle, int] | None = None  # a drafter, and its version
        self._status = coordinator.learner_status = LearnerStatus()

    async def start(self) -> None:
        """A folder that cannot be used fails the start. Later faults only pause the learning."""
        try:
            # On a busy node, a learner that other replicas use may not answer for many minutes.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connect(), _START_S)
        except ray.exceptions.RayError as error:
            raise StartupError(_describe(error)) from None
        self._task = asyncio.create_task(self._supervise())

    def close(self) -> None:
        """The learner ends with the process of the replica that created it."""
        self._task.cancel()

    async def _connect(self) -> None:
        # Ray ends the actor with its creator's handle, so a look-up by name must not replace that.
        self._learner = self._learner or await asyncio.to_thread(self._find_or_create_learner)
        buffer_bytes = self._settings.learner_buffer_bytes
        self._inbox = await self._learner.start.remote(self._plan, buffer_bytes)
        self._swapped = None

    def _find_or_create_learner(self) -> Any:
        """It takes a GPU only if one is left that no replica will need."""
        may_take_gpu = self._serves_on_gpus and self._settings.max_replicas == 1
        here = ray.get_runtime_context().get_node_id()
        free = ray._private.state.available_resources_per_node().get(here, {})
        return _ACTOR_CLASS.options(
            name=f"eyrie-learner:{self._plan.target.checkpoint.name}:{self._plan.folder.path}",
            get_if_exists=True,
            num_cpus=0,
            num_gpus=int(may_take_gpu and free.get("GPU", 0) >= 1),
            enable_task_events=False,
            runtime_env={"env_vars": ACTOR_ENVIRONMENT},
            scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
        ).remote()

    async def _supervise(self) -> None:
        delay_s = 0.0
        while True:
            await asyncio.sleep(delay_s)
            started = time.monotonic()
            try:
                await self._connect()
                await self._learn()
            except Exception as error:
                self._report(replace(self._status, has_work=False, error=_describe(error)))
                if self._learner:
                    ray.kill(self._learner)
                    self._learner = None
            # A learner that keeps failing is restarted less and less often.
            delay_s = max(
                _RESTART_S, min(2 * delay_s - (time.monotonic() - started), _MAX_RESTART_S)
            )

    async def _learn(self) -> None:
        feed_at = 0.0
        while True:
            if is_due := time.monotonic() >= feed_at:
                await self._call_drafter(
                    "send_examples", self._inbox, set(self._coordinator.open_requests())
                )
                feed_at = time.monotonic() + _FEED_S
            may_train = self._serves_on_gpus or not self._coordinator.open_requests()
            if is_due or (may_train and self._status.has_work):
                self._report(await self._learner.step.remote(may_train))
                await self._swap_if_behind()
            else:
                await asyncio.sleep(_IDLE_POLL_S)

    async def _swap_if_behind(self) -> None:
        """A drafter's worker that a recovery has replaced is behind too."""
        wanted = self._pipeline.handle_of(DRAFTER), self._status.version
        if self._status.version and wanted != self._swapped:
            tensors = self._learner.served_tensors.remote()
            if await self._call_drafter("swap_drafter", tensors):
                self._swapped = wanted

    async def _call_drafter(self, method: str, *arguments: object) -> bool:
        """Returns False if the drafter is being replaced, which is the coordinator's business."""
        handle = self._pipeline.handle_of(DRAFTER)
        if handle.info is None:
            return False
        try:
            await handle.call(method, *arguments, concurrency_group="learning")
        except EyrieError as error:
            logger.warning("Learning could not reach the drafter: %s", error)
            return False
        return True

    def _report(self, status: LearnerStatus) -> None:
        if status.error and status.error != self._status.error:
            logger.warning("The learner has a fault, and serving goes on: %s", status.error)
        for promotion in status.promotions:
            if promotion.version > self._status.version:
                logger.info(
                    "Promoted drafter %d: acceptance length %.2f, up from %.2f, on %d new requests",
                    promotion.version,
                    promotion.candidate_length,
                    promotion.served_length,
                    promotion.num_requests,
                )
        self._status = self._coordinator.learner_status = status


def _describe(error: Exception) -> str:
    return first_line(getattr(error, "cause", None) or error)
