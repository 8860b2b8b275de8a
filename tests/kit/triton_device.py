"""Where the Triton kernels run: on a GPU if there is one, and otherwise in the interpreter."""

from dataclasses import replace

import pytest
import torch

from eyrie.models.backends.triton import tiling
from eyrie.models.device import DeviceConfig, best_device

pytest.importorskip("tests.kit.triton_interpreter").speed_up()  # skips where there is no Triton

PLAIN = DeviceConfig(best_device(), torch.float32)
TRITON = replace(PLAIN, backend="triton")
GRAPHED = replace(TRITON, cuda_graphs=True)
# The interpreter cannot multiply bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def split_short_contexts(monkeypatch):
    """Then 32 keys are split, even in the interpreter, and merging takes several turns."""
    small = {"keys": 16, "min_split_keys": 16, "programs_per_sm": 6}
    monkeypatch.setattr(tiling, "DECODE", tiling.DECODE._replace(**small))
    monkeypatch.setattr(tiling, "PREFILL", tiling.PREFILL._replace(rows=64, **small))
    for name, value in ("_MERGED_SPLITS", 2), ("_MERGED_COLUMNS", 64):
        monkeypatch.setattr(f"eyrie.models.backends.triton.kernels.paged_attention.{name}", value)


def assert_within_rounding(actual, expected):
    """`expected` is in float32, from the same inputs."""
    tolerance = max(2e-5, 4 * torch.finfo(actual.dtype).eps)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)
