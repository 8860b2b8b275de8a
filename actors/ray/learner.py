"""The body of the learner's Ray actor. It imports torch only after the actor has started."""

import os
from typing import TYPE_CHECKING

import ray

from eyrie.actors.ray.worker import count_threads, find_location
from eyrie.cluster.learning import LearnerStatus

if TYPE_CHECKING:
    from torch import Tensor

    from eyrie.actors.transport.examples import InboxAddress
    from eyrie.models.learning.plan import LearningPlan


class EyrieLearner:
    """Every replica calls `start`, and the first one's call does the work."""

    def __repr__(self) -> str:
        return "learner"  # Ray labels the actor's log lines with this

    def start(self, plan: "LearningPlan", buffer_bytes: int) -> "InboxAddress":
        import torch

        from eyrie.actors.learner import Learner
        from eyrie.actors.transport.examples import ExampleInbox
        from eyrie.models.host_memory import measure_host

        if not hasattr(self, "_inbox"):
            location = find_location()
            plan.folder.lock()
            torch.set_num_threads(1)
            device = torch.device("cuda" if location.gpu else "cpu")
            # An earlier learner may have stored a better drafter since the plan was made.
            plan = plan.read(plan.folder.path, plan.target, plan.start)
            self._learner = Learner(plan, device, min(buffer_bytes, measure_host().free_bytes // 3))
            self._inbox = ExampleInbox(location, ray.get_runtime_context().get_temp_dir())
            # Only now, since a start must not wait for an idle core. New threads inherit this.
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            torch.set_num_threads(count_threads(location))
        return self._inbox.address

    def step(self, may_train: bool) -> LearnerStatus:
        self._learner.add(self._inbox.drain())
        if may_train:
            self._learner.step()
        return self._learner.status

    def served_tensors(self) -> "dict[str, Tensor]":
        return self._learner.served_tensors()
