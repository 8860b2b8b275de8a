"""What a replica reports about itself once it is ready."""

from collections.abc import Sequence
from dataclasses import dataclass

from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.settings import KEY_VARIABLE, Settings
from eyrie.cluster.topology import WorkerInfo


@dataclass(frozen=True)
class Summary:
    """Plain data, so that the command can read it without importing torch."""

    workers: Sequence[WorkerInfo]
    scheduler_config: SchedulerConfig
    max_model_len: int
    drafter: tuple[str, tuple[int, ...]] | None  # its name and its auxiliary layer ids
    notices: Sequence[str]


def describe_exposure(settings: Settings) -> str | None:
    """A warning, if the server listens beyond loopback without a key."""
    if settings.api_key or settings.listens_on_loopback:
        return None
    remedy = f"set --api-key or {KEY_VARIABLE}"
    return f"Anyone who can reach {settings.host} may use this server; {remedy}"
