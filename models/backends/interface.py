"""The operations that a backend provides. Layers call these, and never ask which backend it is."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from eyrie.models.attention import CacheAccess, ForwardContext, HeadNorms
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import HeadShape, PagedKV
from eyrie.models.rope import Rope, RopeSpec
from eyrie.models.sampling import SamplingMetadata

Linear = Callable[[Tensor], Tensor]
LoadLinear = Callable[[str, int, int, bool], Linear]  # takes a name, features in and out, and bias
ExpertMatrices = tuple[Tensor, Tensor]  # one expert's gate_up and down, each [out, in]
# Takes a list with an `AttentionMetadata` for each `CacheAccess`, and then the input tensors.
ForwardPass = Callable[..., Sequence[Tensor]]
Layers = Callable[[Tensor, ForwardContext], Tensor]


class Runner(Protocol):
    def __call__(self, accesses: Sequence[CacheAccess], *inputs: Tensor) -> Sequence[Tensor]:
        """Run a `ForwardPass`. Each input and output has one row for each token."""


class Experts(Protocol):
    def __call__(self, hidden: Tensor, expert_ids: Tensor) -> Tensor:
        """Pass `hidden` [tokens, k, size] through the experts in `expert_ids` [tokens, k]."""


class DenseLayer(NamedTuple):
    """The parts of a layer that has attention and a gated MLP, which a backend may fuse."""

    number: int
    input_scale: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    rope: Rope
    out: Linear
    mlp_scale: Tensor
    gate_up: Linear
    down: Linear
    eps: float


class Backend(Protocol):
    device_config: DeviceConfig

    def describe(self) -> str:
        """The kernels and the precision, for the start-up log."""

    def obstacle(self) -> str | None:
        """The reason why this process cannot use the backend, or None if it can."""

    def rms_norm(self, hidden: Tensor, scale: Tensor, eps: float) -> Tensor: ...

    def add_and_norm(
        self, residual: Tensor, hidden: Tensor, scale: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The sum of the two tensors, and its RMSNorm."""

    def silu_and_mul(self, gate_up: Tensor) -> Tensor: ...

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
        """The same tokens as `sampling.sample` gives."""

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The type in which `make_linear` keeps a matrix that is stored in this type."""

    def make_linear(self, weight: Tensor, bias: Tensor | None) -> Linear: ...

    def make_experts(self, matrices: Iterable[ExpertMatrices], num_experts: int) -> Experts: ...

    def get_rope(self, spec: RopeSpec, heads: HeadShape) -> Rope:
        """Equal arguments give the same object, so that layers share their cosines and sines."""

    def make_runner(self, forward: ForwardPass, can_capture: bool = True) -> Runner:
        """`can_capture` says that `forward` could be captured in a CUDA graph."""

    def fuse_layers(self, layers: Sequence[DenseLayer], kv: PagedKV) -> Layers | None:
        """One call for consecutive layers with one RoPE, or None if there is no such kernel."""

    def patch_vision_tower(self, tower: nn.Module, load_linear: LoadLinear) -> None:
        """Replace modules of a transformers model with kernels, before its weights are loaded."""
