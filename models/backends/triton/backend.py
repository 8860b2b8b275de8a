"""The backend for GPUs: Triton kernels, torch's matmuls, and CUDA graphs for small batches."""

from collections.abc import Iterable, Sequence
from importlib import import_module

from torch import Tensor

from eyrie.models.backends.interface import ExpertMatrices, Experts, ForwardPass, Runner
from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.backends.triton.cuda_graphs import TritonRunner
from eyrie.models.backends.triton.kernels import elementwise, sampling
from eyrie.models.backends.triton.moe import StackedExperts
from eyrie.models.errors import first_line
from eyrie.models.sampling import SamplingMetadata


class TritonBackend(ReferenceBackend):
    def describe(self) -> str:
        graphs = ", with CUDA graphs" if self.device_config.cuda_graphs else ""
        return f"{self.device_config.dtype_name} in Triton kernels{graphs}"

    def obstacle(self) -> str | None:
        if (obstacle := super().obstacle()) or not self.device_config.is_cuda:
            return obstacle
        try:
            import_module("triton").runtime.driver.active.get_current_target()
        except Exception as error:  # Triton compiles a C module here, which can fail in many ways
            return f"Triton needs a C compiler and Python's headers: {first_line(error)}"
        return None

    def rms_norm(self, hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
        return elementwise.rms_norm(hidden, scale, eps)

    def add_and_norm(
        self, residual: Tensor, hidden: Tensor, scale: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return elementwise.add_and_norm(residual, hidden, scale, eps)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        return elementwise.silu_and_mul(gate_up)

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
        return sampling.sample(logits, metadata, self.device_config)

    def make_experts(self, matrices: Iterable[ExpertMatrices], num_experts: int) -> Experts:
        return StackedExperts(matrices, num_experts, self.device_config)

    def make_runner(self, forward: ForwardPass, can_capture: bool = True) -> Runner:
        return TritonRunner(forward, self.device_config, can_capture)
