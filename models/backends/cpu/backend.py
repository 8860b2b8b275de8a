"""The backend for CPUs: weights stay in the type that they are stored in, and sums are float32."""

from collections.abc import Sequence
from itertools import islice

from torch import Tensor, nn

from eyrie.models.backends.cpu import elementwise, sampling
from eyrie.models.backends.cpu.attention import CpuAttentionMetadata
from eyrie.models.backends.cpu.delta_net import CpuStateMetadata
from eyrie.models.backends.cpu.draft_chain import CpuFusedDrafter
from eyrie.models.backends.cpu.fused_delta_layers import FusedDeltaLayers
from eyrie.models.backends.cpu.fused_layers import FusedLayers
from eyrie.models.backends.cpu.linear import PackedHeadLinear, PackedLinear
from eyrie.models.backends.cpu.lora import CpuLora
from eyrie.models.backends.cpu.rope import CpuRope
from eyrie.models.backends.interface import (
    DenseDeltaLayer,
    DenseDrafter,
    DenseLayer,
    FusedDrafter,
    Layers,
    Linear,
)
from eyrie.models.backends.lora import LoraKernels
from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.kv_cache import HeadShape, PagedKV
from eyrie.models.quantization.matrix import Matrix
from eyrie.models.rope import Rope, RopeSpec
from eyrie.models.sampling import SamplingMetadata, SamplingTensors
from eyrie.models.state_cache import StatePool


class CpuBackend(ReferenceBackend):
    attention_metadata = CpuAttentionMetadata
    state_metadata = CpuStateMetadata

    def rms_norm(self, hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
        return elementwise.rms_norm(hidden, scale, eps)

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
        params = SamplingTensors.of(metadata, self.device_config)
        sampled = iter(sampling.sample(logits, None, params).tolist())
        return [list(islice(sampled, len(each.positions))) for each in metadata]

    def sample_drafts(
        self, logits: Tensor, vocabulary: Tensor, params: SamplingTensors, position_offset: int
    ) -> Tensor:
        return sampling.sample(logits, vocabulary, params, position_offset)

    def make_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        return PackedLinear(
            weight, bias, may_round_inputs=self.device_config.quantization == "int8"
        )

    def make_head_linear(self, weight: Tensor) -> Linear:
        return PackedHeadLinear(weight)

    def fuse_layers(self, layers: Sequence[DenseLayer], kv: PagedKV) -> Layers | None:
        return FusedLayers(layers, kv)

    def fuse_delta_layers(
        self, layers: Sequence[DenseDeltaLayer], pool: StatePool
    ) -> Layers | None:
        return FusedDeltaLayers(layers, pool)

    def fuse_drafter(
        self, drafter: DenseDrafter, embeddings: Tensor, vocabulary: Tensor, kv: PagedKV
    ) -> FusedDrafter | None:
        return CpuFusedDrafter(drafter, embeddings, vocabulary, kv)

    def patch_vision_tower(self, tower: nn.Module) -> None:
        from eyrie.models.backends.cpu.vision_tower import patch_modules  # it imports transformers

        patch_modules(tower)

    def _describe_kernels(self) -> str:
        if self.device_config.quantization == "int8":
            return "C kernels, with integer dot products"
        return "C kernels, with no rounding of the weights, and sums in float32"

    def _make_lora(self) -> LoraKernels:
        return CpuLora()

    def _make_rope(self, spec: RopeSpec, heads: HeadShape) -> Rope:
        return CpuRope(spec, heads)
