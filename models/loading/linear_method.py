"""How a linear layer's weight is loaded, fused, sized and multiplied, quantised or not."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eyrie.models.backends.interface import Activation, Backend, ExpertMatrices, Experts, Linear
from eyrie.models.errors import CheckpointError
from eyrie.models.quantization.config import QuantizationConfig
from eyrie.models.quantization.formats import FLOAT_DTYPES, MatrixReader, Tensors
from eyrie.models.quantization.matrix import Matrix, concatenate
from eyrie.models.quantization.rounding import quantize

_STACK_SCALES = ("_scale_inv", "_weight_scale", "_scale")  # Qwen's, ModelOpt's and FBGEMM's


class LinearWeight(NamedTuple):
    matrix: Matrix
    bias: Tensor | None = None

    def select_outputs(self, indices: Tensor) -> "LinearWeight":
        return LinearWeight(self.matrix[indices], None if self.bias is None else self.bias[indices])


def fuse(parts: Sequence[LinearWeight]) -> LinearWeight:
    """One weight that computes the parts' outputs side by side."""
    biases = [part.bias for part in parts if part.bias is not None]
    matrix = concatenate([part.matrix for part in parts])
    return LinearWeight(matrix, torch.cat(biases) if biases else None)


@dataclass(frozen=True)
class LinearMethod:
    stored_as: QuantizationConfig | None = None
    may_quantize: bool = True  # whether `--quantization` applies

    def load(
        self, module: Tensors, in_features: int, out_features: int, bias: bool = False
    ) -> LinearWeight:
        matrix: Matrix | None = None
        if self.stored_as:
            matrix = MatrixReader(module, self.stored_as, out_features, in_features).read()
        if matrix is None:
            matrix = read_floats(module, "weight", out_features, in_features)
        return LinearWeight(matrix, module.stored("bias", out_features) if bias else None)

    def load_stack(
        self, experts: Tensors, name: str, shape: tuple[int, int, int], is_transposed: bool
    ) -> Iterator[Matrix]:
        """Each expert's matrix from one tensor. `shape` is [experts, out, in]."""
        count, out_features, in_features = shape
        stored_shape = (count, in_features, out_features) if is_transposed else shape
        scale_names = [name + ending for ending in _STACK_SCALES if name + ending in experts]
        if self.stored_as and experts[name].dtype not in (*FLOAT_DTYPES, torch.float8_e4m3fn):
            raise CheckpointError(
                "its experts are stacked in a quantised format that is not supported; "
                "use a checkpoint that stores them one by one"
            )
        if not (self.stored_as and scale_names and experts[name].dtype == torch.float8_e4m3fn):
            stack = read_floats(experts, name, *stored_shape)
            return iter((stack.mT if is_transposed else stack).unbind())
        stack, scales = experts.stored(name, *stored_shape), experts[scale_names[0]]
        if scales.numel() == 1:
            scales = scales.reshape(1).expand(count)
        elif scales.shape[1:] == (out_features, 1):  # FBGEMM's, even beside a transposed stack
            scales = scales.flatten(1)
        if is_transposed:
            stack, scales = stack.mT, scales.mT if scales.ndim == 3 else scales
        reader = MatrixReader(experts, self.stored_as, out_features, in_features)
        return (reader.from_fp8(*expert) for expert in zip(stack, scales, strict=True))

    def build(self, linear: LinearWeight, backend: Backend) -> Linear:
        return backend.make_linear(self._rounded(linear.matrix, backend), linear.bias)

    def build_experts(
        self,
        pairs: Iterable[ExpertMatrices],
        count: int,
        backend: Backend,
        activation: Activation | None = None,
    ) -> Experts:
        """The activation is SiLU by default."""
        rounded = ((self._rounded(a, backend), self._rounded(b, backend)) for a, b in pairs)
        return backend.make_experts(rounded, count, activation or backend.silu_and_mul)

    def _rounded(self, matrix: Matrix, backend: Backend) -> Matrix:
        quantization = backend.device_config.quantization
        if quantization and self.may_quantize and isinstance(matrix, Tensor):
            return quantize(matrix, quantization)
        return matrix


def read_floats(tensors: Tensors, name: str, *shape: int) -> Tensor:
    """Codes that were taken for weights would give wrong results, and no error."""
    tensor = tensors.stored(name, *shape)
    if (dtype := tensor.dtype) not in FLOAT_DTYPES:
        raise CheckpointError(
            f"{tensors.prefix}{name} is stored as {str(dtype).removeprefix('torch.')}, "
            "but no supported quantization_config describes it"
        )
    return tensor
