"""What a replica reports about itself once it is ready."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.settings import KEY_VARIABLE, NO_DRAFTER, Settings
from eyrie.cluster.topology import WorkerInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """Plain data, so that the command can read it without importing torch."""

    workers: Sequence[WorkerInfo]
    scheduler_config: SchedulerConfig
    max_model_len: int
    drafter: tuple[str, tuple[int, ...]] | None  # its name and its auxiliary layer ids
    notices: Sequence[str]
    adapters: Sequence[str] = ()  # a line about each

    def remarks(self, settings: Settings) -> list[str]:
        """How the replica computes. Unlike the notices, these warn of nothing."""
        remarks = sorted({f"Backend: {worker.kernels}" for worker in self.workers})
        remarks += self.adapters
        if (num_states := self.scheduler_config.num_states) and num_states < settings.max_num_seqs:
            remarks.append(
                f"Room for recurrent states limits the requests that run at once to {num_states}; "
                "to raise it, give the KV cache more memory"
                + (" or lower --max-model-len" if settings.max_model_len else "")
            )
        if self.drafter:
            return remarks
        has_lookup = self.scheduler_config.max_drafts > 0
        remark = "No drafter, so " + (
            "only prompt lookup drafts" if has_lookup else "no speculation"
        )
        is_meant = settings.drafter_name == NO_DRAFTER or settings.draft_length is not None
        remedy = "; name one with --drafter, or learn one with --learn-drafter DIR"
        return [*remarks, remark if is_meant else remark + remedy]

    def log(self, settings: Settings) -> None:
        for notice in self.notices:
            logger.warning("%s", notice)
        for remark in self.remarks(settings):
            logger.info("%s", remark)


def describe_exposure(settings: Settings) -> str | None:
    """A warning, if the server listens beyond loopback without a key."""
    if settings.api_key or settings.listens_on_loopback:
        return None
    remedy = f"set --api-key or {KEY_VARIABLE}"
    return f"Anyone who can reach {settings.host} may use this server; {remedy}"
