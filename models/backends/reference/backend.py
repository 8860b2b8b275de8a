"""Every operation in plain torch. The other backends override those that they have kernels for."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eyrie.models import sampling
from eyrie.models.attention import AttentionMetadata, Span
from eyrie.models.backends.interface import (
    Access,
    Activation,
    DenseDeltaLayer,
    DenseDrafter,
    DenseLayer,
    ExpertMatrices,
    Experts,
    ForwardPass,
    FusedDrafter,
    Layers,
    Linear,
    Runner,
)
from eyrie.models.backends.lora import LoraKernels, LoraRun, LoraUpdates
from eyrie.models.backends.reference.attention import ReferenceAttentionMetadata
from eyrie.models.backends.reference.delta_net import ReferenceStateMetadata
from eyrie.models.backends.reference.lora import ReferenceLora
from eyrie.models.backends.reference.moe import SeparateExperts
from eyrie.models.backends.reference.rope import ReferenceRope
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import HeadShape, PagedKV
from eyrie.models.quantization.matrix import Matrix, QuantizedMatrix
from eyrie.models.recurrence import StateAccess, StateMetadata, StateSpan
from eyrie.models.rope import Rope, RopeSpec
from eyrie.models.sampling import SamplingMetadata, SamplingTensors
from eyrie.models.state_cache import StatePool


class ReferenceBackend:
    attention_metadata: Callable[[PagedKV, Sequence[Span]], AttentionMetadata] = (
        ReferenceAttentionMetadata
    )
    state_metadata: Callable[[StatePool, Sequence[StateSpan]], StateMetadata] = (
        ReferenceStateMetadata
    )

    def __init__(self, device_config: DeviceConfig, fallback_note: str | None = None) -> None:
        self.device_config, self._fallback_note = device_config, fallback_note
        self._ropes: dict[tuple[RopeSpec, HeadShape], Rope] = {}
        self._lora: LoraKernels | None = None

    def describe(self) -> str:
        quantization = self.device_config.quantization
        weights = f"; weights quantised to {quantization}" if quantization else ""
        kv_dtype = self.device_config.kv_cache_dtype
        cache = f"; KV cache in {str(kv_dtype).removeprefix('torch.')}" if kv_dtype else ""
        kernels = self._describe_kernels() + weights + cache
        return ". ".join(filter(None, [kernels, self._fallback_note]))

    def obstacle(self) -> str | None:
        return self.device_config.obstacle()

    def rms_norm(self, hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
        return torch.rms_norm(hidden, scale.shape, scale, eps)

    def add_and_norm(
        self, residual: Tensor, hidden: Tensor, scale: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = residual + hidden
        return total, self.rms_norm(total, scale, eps)

    def norm_and_add(
        self, residual: Tensor, hidden: Tensor, scale: Tensor, eps: float, factor: Tensor | None
    ) -> Tensor:
        total = residual + self.rms_norm(hidden, scale, eps)
        return total if factor is None else total * factor

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def gelu_and_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.gelu(gate, approximate="tanh") * up

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return (cap * (logits.float() / cap).tanh()).to(logits.dtype)

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
        return sampling.sample(logits, metadata)

    def sample_drafts(
        self, logits: Tensor, vocabulary: Tensor, params: SamplingTensors, position_offset: int
    ) -> Tensor:
        return sampling.sample_drafts(logits, vocabulary, params, position_offset)

    def make_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        put, device = self.device_config.put, self.device_config.device
        bias = None if bias is None else put(bias)
        if isinstance(weight, Tensor):
            return partial(F.linear, weight=put(weight.contiguous()), bias=bias)
        return self._make_quantized_linear(weight.map(lambda t: t.contiguous().to(device)), bias)

    def adapt_linear(self, linear: Linear, bias: Tensor | None, updates: LoraUpdates) -> Linear:
        self._lora = self._lora or self._make_lora()
        return self._lora.adapt(linear, bias, updates)

    def select_adapters(self, runs: Iterable[LoraRun]) -> None:
        if self._lora:
            self._lora.select(list(runs))

    def make_head_linear(self, weight: Tensor) -> Linear:
        transposed = self.device_config.put(weight.contiguous()).mT
        return lambda heads: torch.bmm(heads.transpose(0, 1), transposed).transpose(0, 1)

    def make_experts(
        self, matrices: Iterable[ExpertMatrices], num_experts: int, activation: Activation
    ) -> Experts:
        return SeparateExperts(matrices, activation, self)

    def get_rope(self, spec: RopeSpec, heads: HeadShape) -> Rope:
        if (spec, heads) not in self._ropes:
            self._ropes[spec, heads] = self._make_rope(spec, heads)
        return self._ropes[spec, heads]

    def make_runner(self, forward: ForwardPass, can_capture: bool = True) -> Runner:
        def describe(access: Access) -> Sequence[AttentionMetadata | StateMetadata]:
            if isinstance(access, StateAccess):
                return [self.state_metadata(*access)]
            kv, spans, num_steps = access
            later = ([span.shifted(step) for span in spans] for step in range(1, num_steps))
            return [self.attention_metadata(kv, own) for own in (spans, *later)]

        def run(accesses: Sequence[Access], *inputs: Tensor) -> Sequence[Tensor]:
            return forward([each for access in accesses for each in describe(access)], *inputs)

        return run

    def fuse_layers(self, layers: Sequence[DenseLayer], kv: PagedKV) -> Layers | None:
        return None

    def fuse_delta_layers(
        self, layers: Sequence[DenseDeltaLayer], pool: StatePool
    ) -> Layers | None:
        return None

    def fuse_drafter(
        self, drafter: DenseDrafter, embeddings: Tensor, vocabulary: Tensor, kv: PagedKV
    ) -> FusedDrafter | None:
        return None

    def patch_vision_tower(self, tower: nn.Module) -> None:
        """transformers' own modules are the reference."""

    def _make_quantized_linear(self, weight: QuantizedMatrix, bias: Tensor | None) -> Linear:
        """The matrix stays quantised in memory, and is dequantised for each call."""
        return lambda hidden: F.linear(hidden, weight.dequantize().to(hidden.dtype), bias)

    def _describe_kernels(self) -> str:
        return f"{self.device_config.dtype_name} in plain torch"

    def _make_lora(self) -> LoraKernels:
        return ReferenceLora(self.device_config)

    def _make_rope(self, spec: RopeSpec, heads: HeadShape) -> Rope:
        return ReferenceRope(spec, heads, self.device_config)
