"""Triton kernels. Each has a twin in plain torch, which runs anywhere and is its reference.

They compute in float32, whatever they read and write. Triton is not installed everywhere, so their
modules are imported only when they are used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eyrie.models.backends.triton.elementwise import add_and_norm, rms_norm, silu_and_mul
    from eyrie.models.backends.triton.moe import group_by_expert, grouped_matmul
    from eyrie.models.backends.triton.sampling import sample

__all__ = [
    "add_and_norm",
    "group_by_expert",
    "grouped_matmul",
    "rms_norm",
    "sample",
    "silu_and_mul",
]
_HOMES = {
    "add_and_norm": "elementwise",
    "silu_and_mul": "elementwise",
    "group_by_expert": "moe",
    "grouped_matmul": "moe",
    "rms_norm": "elementwise",
    "sample": "sampling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
