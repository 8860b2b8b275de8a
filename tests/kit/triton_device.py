"""Where the Triton kernels run: on a GPU if there is one, and otherwise in the interpreter."""

from dataclasses import replace

import pytest
import torch

from eyrie.models.device import DeviceConfig, best_device

pytest.importorskip("tests.kit.triton_interpreter").speed_up()  # skips where there is no Triton

PLAIN = DeviceConfig(best_device(), torch.float32)
TRITON = replace(PLAIN, backend="triton")
GRAPHED = replace(TRITON, cuda_graphs=True)
# The interpreter cannot multiply bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def assert_within_rounding(actual, expected):
    """`expected` is in float32, from the same inputs."""
    tolerance = max(2e-5, 4 * torch.finfo(actual.dtype).eps)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)
