"""The backend for GPUs: Triton kernels, torch's matmuls, and CUDA graphs for small batches."""

from collections.abc import Iterable, Sequence
from functools import partial
from importlib import import_module

from torch import Tensor, nn

from eyrie.models.backends.interface import (
    Activation,
    ExpertMatrices,
    Experts,
    ForwardPass,
    Linear,
    Runner,
)
from eyrie.models.backends.lora import LoraKernels
from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.backends.triton.cuda_graphs import TritonRunner
from eyrie.models.backends.triton.fp8_linear import Fp8Linear
from eyrie.models.backends.triton.kernels import elementwise, sampling
from eyrie.models.backends.triton.kernels.matmul import quantized_matmul
from eyrie.models.backends.triton.lora import TritonLora
from eyrie.models.backends.triton.moe import StackedExperts, TokenCount
from eyrie.models.errors import first_line
from eyrie.models.quantization.matrix import QuantizedMatrix
from eyrie.models.sampling import SamplingMetadata, SamplingTensors


class TritonBackend(ReferenceBackend):
    _token_count: TokenCount | None = None  # only in a model with experts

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

    def norm_and_add(
        self, residual: Tensor, hidden: Tensor, scale: Tensor, eps: float, factor: Tensor | None
    ) -> Tensor:
        return elementwise.norm_and_add(residual, hidden, scale, eps, factor)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        return elementwise.silu_and_mul(gate_up)

    def gelu_and_mul(self, gate_up: Tensor) -> Tensor:
        return elementwise.gelu_and_mul(gate_up)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return elementwise.soft_cap(logits, cap)

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
        return sampling.sample(logits, metadata, self.device_config)

    def sample_drafts(
        self, logits: Tensor, vocabulary: Tensor, params: SamplingTensors, position_offset: int
    ) -> Tensor:
        return sampling.sample_drafts(logits, vocabulary, params, position_offset)

    def make_experts(
        self, matrices: Iterable[ExpertMatrices], num_experts: int, activation: Activation
    ) -> Experts:
        device_config = self.device_config
        self._token_count = self._token_count or TokenCount(device_config.device)
        return StackedExperts(matrices, num_experts, activation, device_config, self._token_count)

    def make_runner(self, forward: ForwardPass, can_capture: bool = True) -> Runner:
        runner = TritonRunner(forward, self.device_config, can_capture)
        return partial(self._token_count.run, runner) if self._token_count else runner

    def patch_vision_tower(self, tower: nn.Module) -> None:
        from eyrie.models.backends.triton import vision_tower  # it imports transformers

        vision_tower.patch_attention(tower)
        vision_tower.patch_convolutions(tower)

    def _make_quantized_linear(self, weight: QuantizedMatrix, bias: Tensor | None) -> Linear:
        if self.device_config.quantization == "fp8" and Fp8Linear.can_run(
            weight, self.device_config
        ):
            return Fp8Linear(weight, bias)
        return partial(quantized_matmul, weight=weight, bias=bias)

    def _make_lora(self) -> LoraKernels:
        return TritonLora(self.device_config)

    def _describe_kernels(self) -> str:
        graphs = ", with CUDA graphs" if self.device_config.cuda_graphs else ""
        return f"{self.device_config.dtype_name} in Triton kernels{graphs}"
