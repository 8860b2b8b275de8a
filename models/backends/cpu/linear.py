"""Matmuls whose weights stay as narrow as they are stored. Four tokens cost about what one does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.backends.cpu.memory import allocate
from eyrie.models.quantization.matrix import Encoding, Matrix, QuantizedMatrix

# `matrix.h` numbers its formats as these, followed by each `Encoding`.
WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_INPUT_BLOCK = 32


class PackedLinear:
    def __init__(self, weight: Matrix, bias: Tensor | None, may_round_inputs: bool = False) -> None:
        self.out_features, self.in_features = weight.shape
        self._tensors: list[Tensor] = []  # they own the memory that `matrix` points to
        self.lora: object = None  # likewise, for `matrix.lora`
        self.matrix = abi.Matrix(in_features=self.in_features, out_features=self.out_features)
        if bias is not None:
            self._tensors.append(bias.float().contiguous())
            self.matrix.bias = abi.address(self._tensors[-1], self.out_features)
        if isinstance(weight, Tensor):
            weight = weight if weight.dtype in WEIGHT_DTYPES else weight.float()
            self.matrix.format = WEIGHT_DTYPES.index(weight.dtype)
            self.matrix.panels, self.matrix.panel_bytes = self._pack(weight)
        else:
            self._pack_quantized(weight, may_round_inputs)

    def __call__(self, hidden: Tensor) -> Tensor:
        hidden, leading = hidden.contiguous(), hidden.shape[:-1]
        given = abi.address(hidden, *leading, self.in_features)
        out = hidden.new_empty(*leading, self.out_features)
        abi.library().matmul(self.matrix, given, leading.numel(), None, out.data_ptr())
        return out

    def _pack_quantized(self, weight: QuantizedMatrix, may_round_inputs: bool) -> None:
        matrix, encoding, zero_points = self.matrix, weight.encoding, weight.zero_points
        num_bytes = -(-self.in_features // _INPUT_BLOCK) * _INPUT_BLOCK * encoding.bits // 8
        codes = F.pad(weight.codes, (0, num_bytes - weight.codes.shape[1])).contiguous()
        matrix.format = len(WEIGHT_DTYPES) + encoding
        matrix.panels, matrix.panel_bytes = self._pack(codes.view(torch.int32))
        matrix.scales, _ = self._pack(weight.scales)
        matrix.scale_format = WEIGHT_DTYPES.index(weight.scales.dtype)
        matrix.group_size, matrix.num_groups = weight.group_size, weight.scales.shape[1]
        if zero_points is not None and (zero_points != 1 << encoding.bits - 1).any():
            matrix.zero_points, _ = self._pack(zero_points)
        if weight.output_scales is not None:
            matrix.output_scales, _ = self._pack(weight.output_scales[:, None])
        fits_a_byte = encoding is Encoding.INT4 or (encoding.is_integer and not matrix.zero_points)
        has_whole_blocks = matrix.num_groups == 1 or matrix.group_size % _INPUT_BLOCK == 0
        matrix.has_int8_inputs = may_round_inputs and fits_a_byte and has_whole_blocks

    def _pack(self, by_output: Tensor) -> tuple[int, int]:
        """Reorder a tensor into panels. Returns their address, and the bytes of each."""
        width = abi.panel_width()
        if short := -len(by_output) % width:
            by_output = F.pad(by_output, (0, 0, 0, short))
        halves = by_output.unflatten(0, (-1, 2, width // 2))  # [panels, 2, lanes, lines]
        ordered = halves.permute((0, 3, 2, 1) if halves.dtype == torch.bfloat16 else (0, 3, 1, 2))
        self._tensors.append(panels := allocate(ordered.shape, ordered.dtype).copy_(ordered))
        return panels.data_ptr(), panels[0].nbytes


class PackedHeadLinear:
    """A `PackedLinear` for each head, all in one call."""

    def __init__(self, weight: Tensor) -> None:
        self._linears = [PackedLinear(matrix, None) for matrix in weight]
        self._matrices = (abi.Matrix * len(weight))(*(each.matrix for each in self._linears))
        self._shape = weight.shape

    def __call__(self, heads: Tensor) -> Tensor:
        (num_heads, out_features, in_features), count = self._shape, len(heads)
        by_head = heads.transpose(0, 1).contiguous()
        given = abi.address(by_head, num_heads, count, in_features)
        out = heads.new_empty(num_heads, count, out_features)
        abi.library().batched_matmul(self._matrices, num_heads, given, count, out.data_ptr())
        return out.transpose(0, 1)
