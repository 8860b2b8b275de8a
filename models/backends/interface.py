"""The operations that a backend provides. Layers call these, and never ask which backend it is."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from eyrie.models.attention import CacheAccess, ForwardContext, HeadNorms, Span
from eyrie.models.backends.lora import LoraRun, LoraUpdates
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import HeadShape, PagedKV
from eyrie.models.quantization.matrix import Matrix
from eyrie.models.recurrence import DeltaNetParams, StateAccess
from eyrie.models.rope import Rope, RopeSpec
from eyrie.models.sampling import SamplingMetadata, SamplingTensors
from eyrie.models.state_cache import StatePool

Linear = Callable[[Tensor], Tensor]
Activation = Callable[[Tensor], Tensor]  # of a gated MLP, such as `Backend.silu_and_mul`
ExpertMatrices = tuple[Matrix, Matrix]  # one expert's gate_up and down
Access = CacheAccess | StateAccess
# Takes a list with the backend's metadata for each step of each `Access`, and then the inputs.
ForwardPass = Callable[..., Sequence[Tensor]]
Layers = Callable[[Tensor, ForwardContext], Tensor]


class Kernel(nn.Module):
    """A function in the place of a module of a transformers model."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class Runner(Protocol):
    def __call__(self, accesses: Sequence[Access], *inputs: Tensor) -> Sequence[Tensor]:
        """Run a `ForwardPass`. Each input and output has one row for each token.

        Given the same `accesses` object again, it may reuse its plan, so never change one in place.
        """


class Experts(Protocol):
    def __call__(self, hidden: Tensor, expert_ids: Tensor) -> Tensor:
        """Pass `hidden` [tokens, k, size] through the experts in `expert_ids` [tokens, k]."""


class DenseLayer(NamedTuple):
    """The parts of a layer that has attention and a gated MLP, which a backend may fuse."""

    number: int
    input_scale: Tensor | None
    qkv: Linear
    head_norms: HeadNorms | None
    rope: Rope
    out: Linear
    mlp_scale: Tensor
    gate_up: Linear
    down: Linear
    eps: float
    output_gate: Linear | None = None  # its sigmoid multiplies the attended values


class DenseDeltaLayer(NamedTuple):
    """The parts of a layer that has a delta net and a gated MLP, which a backend may fuse."""

    number: int
    input_scale: Tensor
    qkvz: Linear
    ba: Linear
    params: DeltaNetParams
    out: Linear
    mlp_scale: Tensor
    gate_up: Linear
    down: Linear
    eps: float


class DenseDrafter(NamedTuple):
    """The parts of an EAGLE or Eagle-3 drafter with dense layers, which a backend may fuse."""

    layers: Sequence[DenseLayer]
    head: Linear
    final_scale: Tensor | None
    fc: Linear | None = None  # EAGLE's, over the embedding and the features
    feature_scale: Tensor | None = None  # Eagle-3's norm of the features
    norm_before_residual: bool = False
    norm_output: bool = True
    holds_window: bool = False


class FusedDrafter(Protocol):
    def extend(
        self, spans: Sequence[Span], features: Tensor, token_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write the KV of these tokens, and return their `attended` and `hidden` for `chain`."""

    def chain(
        self,
        spans: Sequence[Span],
        num_drafts: int,
        attended: Tensor,
        hidden: Tensor,
        params: SamplingTensors,
    ) -> Tensor:
        """Draft [sequences, num_drafts] tokens. Each span is that of a sequence's first draft.

        `attended` and `hidden` are the inputs of the last layer's `finish`, and may be overwritten.
        """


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

    def norm_and_add(
        self, residual: Tensor, hidden: Tensor, scale: Tensor, eps: float, factor: Tensor | None
    ) -> Tensor:
        """The residual plus the RMSNorm of `hidden`, times the one element of `factor` if given."""

    def silu_and_mul(self, gate_up: Tensor) -> Tensor: ...

    def gelu_and_mul(self, gate_up: Tensor) -> Tensor:
        """With GELU in its tanh form."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap). It may overwrite `logits`."""

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[list[int]]:
        """The same tokens as `sampling.sample` gives."""

    def sample_drafts(
        self, logits: Tensor, vocabulary: Tensor, params: SamplingTensors, position_offset: int
    ) -> Tensor:
        """`sampling.sample_drafts`, without waiting for the GPU."""

    def make_linear(self, weight: Matrix, bias: Tensor | None) -> Linear: ...

    def adapt_linear(self, linear: Linear, bias: Tensor | None, updates: LoraUpdates) -> Linear:
        """Add LoRA adapters to a result of `make_linear`, which had this bias."""

    def select_adapters(self, runs: Iterable[LoraRun]) -> None:
        """Choose each row's adapter, until the next call. The last run takes any further rows."""

    def make_head_linear(self, weight: Tensor) -> Linear:
        """A matrix for each head: `weight` is [heads, out, in], and inputs [tokens, heads, in]."""

    def make_experts(
        self, matrices: Iterable[ExpertMatrices], num_experts: int, activation: Activation
    ) -> Experts: ...

    def get_rope(self, spec: RopeSpec, heads: HeadShape) -> Rope:
        """Equal arguments give the same object, so that layers share their cosines and sines."""

    def make_runner(self, forward: ForwardPass, can_capture: bool = True) -> Runner:
        """`can_capture` says that `forward` could be captured in a CUDA graph."""

    def fuse_layers(self, layers: Sequence[DenseLayer], kv: PagedKV) -> Layers | None:
        """One call for consecutive layers with one RoPE, or None if there is no such kernel."""

    def fuse_delta_layers(
        self, layers: Sequence[DenseDeltaLayer], pool: StatePool
    ) -> Layers | None:
        """One call for consecutive layers, or None if there is no such kernel."""

    def fuse_drafter(
        self, drafter: DenseDrafter, embeddings: Tensor, vocabulary: Tensor, kv: PagedKV
    ) -> FusedDrafter | None:
        """One call to write the KV and one for a chain of drafts, or None without such kernels."""

    def patch_vision_tower(self, tower: nn.Module) -> None:
        """Replace a transformers model's norms, activations and attention with kernels."""
