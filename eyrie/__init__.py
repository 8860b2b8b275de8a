"""Eyrie serves vision-language models on Ray. These are its public names; all else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eyrie.cluster.errors import EyrieError
    from eyrie.deploy.client.client import Client
    from eyrie.deploy.engine.replies import Reply, Usage
    from eyrie.deploy.serve.app import build_app
    from eyrie.deploy.serve.embedded import init

__all__ = ["Client", "EyrieError", "Reply", "Usage", "build_app", "init"]

# Imported on first use: `import eyrie` must not load torch, nor Ray before `init` has prepared it.
_HOMES = {
    "Client": "eyrie.deploy.client.client",
    "EyrieError": "eyrie.cluster.errors",
    "Reply": "eyrie.deploy.engine.replies",
    "Usage": "eyrie.deploy.engine.replies",
    "build_app": "eyrie.deploy.serve.app",
    "init": "eyrie.deploy.serve.embedded",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'eyrie' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
