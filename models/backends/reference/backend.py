"""Every operation in plain torch. The other backends override those that they have kernels for."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import starmap

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eyrie.models import sampling
from eyrie.models.attention import AttentionMetadata, CacheAccess, Span
from eyrie.models.backends.interface import (
    DenseLayer,
    ExpertMatrices,
    Experts,
    ForwardPass,
    Layers,
    Linear,
    LoadLinear,
    Runner,
)
from eyrie.models.backends.reference.attention import ReferenceAttentionMetadata
from eyrie.models.backends.reference.moe import SeparateExperts
from eyrie.models.backends.reference.rope import ReferenceRope
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import HeadShape, PagedKV
from eyrie.models.rope import Rope, RopeSpec
from eyrie.models.sampling import SamplingMetadata


class ReferenceBackend:
    attention_metadata: Callable[[PagedKV, Sequence[Span]], AttentionMetadata] = (
        ReferenceAttentionMetadata
    )

    def __init__(self, device_config: DeviceConfig, fallback_note: str | None = None) -> None:
        self.device_config, self._fallback_note = device_config, fallback_note
        self._ropes: dict[tuple[RopeSpec, HeadShape], Rope] = {}

    def describe(self) -> str:
        description = f"{self.device_config.dtype_name} in plain torch"
        return ". ".join(filter(None, [description, self._fallback_note]))

    def obstacle(self) -> str | None:
        return self.device_config.obstacle()

    def rms_norm(self, hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
        return torch.rms_norm(hidden, scale.shape, scale, eps)

    def add_and_norm(
        self, residual: Tensor, hidden: Tensor, scale: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = residual + hidden
        return total, self.rms_norm(total, scale, eps)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
        return sampling.sample(logits, metadata)

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        return self.device_config.dtype

    def make_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        put = self.device_config.put
        return partial(F.linear, weight=put(weight), bias=None if bias is None else put(bias))

    def make_experts(self, matrices: Iterable[ExpertMatrices], num_experts: int) -> Experts:
        return SeparateExperts(matrices, self)

    def get_rope(self, spec: RopeSpec, heads: HeadShape) -> Rope:
        if (spec, heads) not in self._ropes:
            self._ropes[spec, heads] = self._make_rope(spec, heads)
        return self._ropes[spec, heads]

    def make_runner(self, forward: ForwardPass, can_capture: bool = True) -> Runner:
        def run(accesses: Sequence[CacheAccess], *inputs: Tensor) -> Sequence[Tensor]:
            return forward(list(starmap(self.attention_metadata, accesses)), *inputs)

        return run

    def fuse_layers(self, layers: Sequence[DenseLayer], kv: PagedKV) -> Layers | None:
        return None

    def patch_vision_tower(self, tower: nn.Module, load_linear: LoadLinear) -> None:
        """transformers' own modules are the reference."""

    def _make_rope(self, spec: RopeSpec, heads: HeadShape) -> Rope:
        return ReferenceRope(spec, heads, self.device_config)
