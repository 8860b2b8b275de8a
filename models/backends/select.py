"""The one place where a backend is chosen."""

import torch

from eyrie.models.backends.cpu import abi
from eyrie.models.backends.cpu.backend import CpuBackend
from eyrie.models.backends.interface import Backend
from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.device import DeviceConfig


def select_backend(device_config: DeviceConfig) -> Backend:
    """Call it in the process that will compute: the C kernels are compiled for its processor."""
    match device_config.backend:
        case "triton":
            from eyrie.models.backends.triton.backend import TritonBackend  # Triton is optional

            return TritonBackend(device_config)
        case "cpu":
            obstacle = abi.obstacle()
            if obstacle is None:
                return CpuBackend(device_config)
            return ReferenceBackend(device_config, f"The faster C kernels cannot run: {obstacle}")
    return ReferenceBackend(device_config)


META = select_backend(DeviceConfig(torch.device("meta"), torch.float32))  # for checking shapes
