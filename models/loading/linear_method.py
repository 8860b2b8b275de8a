"""How a linear layer's weight is loaded, fused, sized and multiplied, quantised or not."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from eyrie.models.backends.interface import Activation, Backend, ExpertMatrices, Experts, Linear
from eyrie.models.errors import CheckpointError
from eyrie.models.quantization.config import QuantizationConfig
from eyrie.models.quantization.formats import FLOAT_DTYPES, INPUT_ALIGNMENT, MatrixReader, Tensors
from eyrie.models.quantization.matrix import Matrix, concatenate, to_dense
from eyrie.models.quantization.rounding import quantize
from eyrie.models.sharding import Size, Split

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
        self, module: Tensors, in_features: Size, out_features: Size, bias: bool = False
    ) -> LinearWeight:
        """Of the shards that split the inputs, only the first has the bias."""
        inputs, outputs = Split.of(in_features), Split.of(out_features)
        shape = outputs.total, inputs.total

        def read(rows: slice, columns: slice) -> Matrix:
            config = self.stored_as
            if config and (quantized := MatrixReader(module, config, *shape, rows, columns).read()):
                return quantized
            return read_floats(module, "weight", *shape)[rows, columns]

        matrix = _read_blocks(read, outputs, inputs)
        if not bias or inputs.parts[0].start:
            return LinearWeight(matrix)
        return LinearWeight(matrix, outputs.take(module.stored("bias", outputs.total)))

    def load_stack(
        self, experts: Tensors, name: str, shape: tuple[int, Size, Size], is_transposed: bool
    ) -> Iterator[Matrix]:
        """Each expert's matrix from one tensor. `shape` is [experts, out, in]."""
        count, outputs, inputs = shape[0], Split.of(shape[1]), Split.of(shape[2])
        sides = (inputs, outputs) if is_transposed else (outputs, inputs)
        stored_shape, config = (count, sides[0].total, sides[1].total), self.stored_as
        scale_names = [name + ending for ending in _STACK_SCALES if name + ending in experts]
        if config and experts[name].dtype not in (*FLOAT_DTYPES, torch.float8_e4m3fn):
            raise CheckpointError(
                "its experts are stacked in a quantised format that is not supported; "
                "use a checkpoint that stores them one by one"
            )
        if not (config and scale_names and experts[name].dtype == torch.float8_e4m3fn):
            stack = read_floats(experts, name, *stored_shape)
            own = (sides[1].take(sides[0].take(matrix), 1) for matrix in stack)
            return (matrix.T if is_transposed else matrix for matrix in own)
        stack, scales = experts.stored(name, *stored_shape), experts[scale_names[0]]
        if scales.numel() == 1:
            scales = scales.reshape(1).expand(count)
        elif scales.shape[1:] == (outputs.total, 1):  # FBGEMM's, even beside a transposed stack
            scales = scales.flatten(1)
        if is_transposed:
            stack, scales = stack.mT, scales.mT if scales.ndim == 3 else scales
        reader = partial(MatrixReader, experts, config, outputs.total, inputs.total)

        def load_expert(codes: Tensor, scales: Tensor) -> Matrix:
            return _read_blocks(lambda *at: reader(*at).from_fp8(codes, scales), outputs, inputs)

        return (load_expert(*expert) for expert in zip(stack, scales, strict=True))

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


def _read_blocks(read: Callable[[slice, slice], Matrix], outputs: Split, inputs: Split) -> Matrix:
    """A matrix whose inputs are cut inside a word of codes is dequantised."""
    (wanted,) = inputs.parts
    start = wanted.start - wanted.start % INPUT_ALIGNMENT
    aligned = slice(start, min(wanted.stop + -wanted.stop % INPUT_ALIGNMENT, inputs.total))
    matrix = concatenate([read(part, aligned) for part in outputs.parts])
    if aligned == wanted:
        return matrix
    return to_dense(matrix)[:, wanted.start - start : wanted.stop - start]


def read_floats(tensors: Tensors, name: str, *shape: int) -> Tensor:
    """Codes that were taken for weights would give wrong results, and no error."""
    tensor = tensors.stored(name, *shape)
    if (dtype := tensor.dtype) not in FLOAT_DTYPES:
        raise CheckpointError(
            f"{tensors.prefix}{name} is stored as {str(dtype).removeprefix('torch.')}, "
            "but no supported quantization_config describes it"
        )
    return tensor
