"""The backend for CPUs: weights stay in the type that they are stored in, and sums are float32."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from eyrie.models.backends.cpu import elementwise, sampling
from eyrie.models.backends.cpu.attention import CpuAttentionMetadata
from eyrie.models.backends.cpu.fused_layers import FusedLayers
from eyrie.models.backends.cpu.linear import WEIGHT_DTYPES, PackedLinear
from eyrie.models.backends.cpu.rope import CpuRope
from eyrie.models.backends.interface import DenseLayer, Layers, Linear, LoadLinear
from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.kv_cache import HeadShape, PagedKV
from eyrie.models.rope import Rope, RopeSpec
from eyrie.models.sampling import SamplingMetadata


class CpuBackend(ReferenceBackend):
    attention_metadata = CpuAttentionMetadata

    def describe(self) -> str:
        return "C kernels, with the weights in their stored type and sums in float32"

    def rms_norm(self, hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
        return elementwise.rms_norm(hidden, scale, eps)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        return elementwise.silu_and_mul(gate_up)

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
        return sampling.sample(logits, metadata)

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if stored in WEIGHT_DTYPES else torch.float32

    def make_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return PackedLinear(weight.to(self.weight_dtype(weight.dtype)), bias)

    def fuse_layers(self, layers: Sequence[DenseLayer], kv: PagedKV) -> Layers | None:
        return FusedLayers(layers, kv)

    def patch_vision_tower(self, tower: nn.Module, load_linear: LoadLinear) -> None:
        from eyrie.models.backends.cpu.vision_tower import patch_modules  # it imports transformers

        patch_modules(tower, load_linear)

    def _make_rope(self, spec: RopeSpec, heads: HeadShape) -> Rope:
        return CpuRope(spec, heads)
