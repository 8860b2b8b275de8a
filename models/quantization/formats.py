"""Reads a block of one module's matrix, in any supported checkpoint format, as a `QuantizedMatrix`.

| Codes are in | Formats |
|---|---|
| `weight` | fp8; compressed-tensors' W8A8 and FP8; ModelOpt's FP8 and NVFP4 |
| `weight_packed` | compressed-tensors' W4A16, W8A16, NVFP4 and MXFP4 |
| `qweight` | AWQ and GPTQ |

Scales for activations and for the KV cache are not read, since those are not rounded.
"""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.quantization.config import QuantizationConfig
from eyrie.models.quantization.matrix import Encoding, QuantizedMatrix, unpack_codes

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INPUT_ALIGNMENT = 8  # words of codes, and the kernels' groups, hold multiples of this many inputs
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the place in a word of each of its outputs


class Tensors(Protocol):
    """A checkpoint's tensors, under some prefix."""

    @property
    def prefix(self) -> str: ...

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> Tensor: ...

    def stored(self, name: str, *shape: int) -> Tensor:
        """Raises `CheckpointError` if the tensor is missing or has another shape."""


@dataclass(frozen=True)
class MatrixReader:
    """Codes and scales are cut before they are unpacked, so the rest of them is not read."""

    tensors: Tensors  # those of one module
    config: QuantizationConfig
    out_features: int
    in_features: int
    outputs: slice
    inputs: slice  # it starts at a multiple of `INPUT_ALIGNMENT`, and stops at one or at the end

    def read(self) -> QuantizedMatrix | None:
        """None if this module is not quantised."""
        for name in "pre_quant_scale", "input_quantizer._pre_quant_scale", "weight_g_idx":
            if name in self.tensors:
                raise self._error(f"has a {name}, which is not supported")
        if "qweight" in self.tensors:
            return self._read_awq() if self.config.method == "awq" else self._read_gptq()
        if "weight_packed" in self.tensors:
            is_fp4 = self.tensors["weight_packed"].dtype == torch.uint8
            return self._read_fp4("weight_packed") if is_fp4 else self._read_packed_integers()
        match self.tensors["weight"].dtype:
            case torch.uint8:
                return self._read_fp4("weight")
            case torch.int8:
                return self._read_int8()
            case torch.float8_e4m3fn:
                # Despite its name, `weight_scale_inv` multiplies too.
                name = "weight_scale_inv" if "weight_scale_inv" in self.tensors else "weight_scale"
                return self.from_fp8(self._whole("weight"), self.tensors[name])
        if "weight_scale" in self.tensors:
            raise self._error("has a scale, but its weight was saved without being compressed")
        return None

    def from_fp8(self, weight: Tensor, scales: Tensor) -> QuantizedMatrix:
        return self._matrix(Encoding.FP8, self._block(weight).view(torch.uint8), scales)

    def _read_int8(self) -> QuantizedMatrix:
        codes = _to_unsigned(self._block(self._whole("weight")))
        scales = self.tensors["weight_scale"]
        if "weight_zero_point" not in self.tensors:
            return self._matrix(Encoding.INT8, codes, scales)
        zero_points = self.tensors.stored("weight_zero_point", *scales.shape)
        return self._matrix(Encoding.INT8, codes, scales, _to_unsigned(zero_points))

    def _read_packed_integers(self) -> QuantizedMatrix:
        encoding = self._integer_encoding(self.tensors["weight_packed"].shape[-1])
        per_word, scales = 32 // encoding.bits, self.tensors["weight_scale"]
        words = self.tensors.stored("weight_packed", self.out_features, self._num_words(encoding))
        zero_points = None
        if "weight_zero_point" in self.tensors:
            stored = self.tensors["weight_zero_point"]
            if stored.dtype == torch.int32:  # packed along the outputs
                shape = -(-self.out_features // per_word), scales.shape[-1]
                stored = self.tensors.stored("weight_zero_point", *shape)
                zero_points = unpack_codes(stored.T, encoding.bits).T[: self.out_features]
            else:
                zero_points = (stored.int() + (1 << encoding.bits - 1)).to(torch.uint8)
        codes = self._block(words, per_word).view(torch.uint8)
        return self._matrix(encoding, codes, scales, zero_points)

    def _read_fp4(self, name: str) -> QuantizedMatrix:
        codes = self._block(self.tensors.stored(name, self.out_features, self.in_features // 2), 2)
        scales = self.tensors["weight_scale"]
        if not any(each in self.tensors for each in ("weight_scale_2", "weight_global_scale")):
            if scales.dtype == torch.float8_e4m3fn:
                raise self._error("is in NVFP4, but has no global scale")
            return self._matrix(Encoding.FP4, codes, scales)  # MXFP4
        scales = scales.view(torch.float8_e4m3fn) if scales.dtype == torch.uint8 else scales
        matrix = self._matrix(Encoding.FP4, codes, scales)
        if name == "weight":
            scale = self.tensors["weight_scale_2"].float()
        else:
            scale = self.tensors["weight_global_scale"].float().reciprocal()
        return replace(matrix, output_scales=scale.reshape(1).repeat(len(codes)))

    def _read_awq(self) -> QuantizedMatrix:
        scales, num_words = self.tensors["scales"], self.out_features // 8
        words = self.tensors.stored("qweight", self.in_features, num_words)
        covering = _repack_awq(words[self.inputs, _covering(self.outputs, 8)])
        codes = covering.narrow(0, self.outputs.start % 8, self.outputs.stop - self.outputs.start)
        zeros = unpack_codes(self.tensors.stored("qzeros", len(scales), num_words), 4)
        zero_points = zeros.view(-1, 8)[:, _AWQ_ORDER].view(len(scales), -1).T
        return self._matrix(Encoding.INT4, codes, scales.T, zero_points)

    def _read_gptq(self) -> QuantizedMatrix:
        encoding, scales = (
            self._integer_encoding(len(self.tensors["qweight"])),
            self.tensors["scales"],
        )
        words = self.tensors.stored("qweight", self._num_words(encoding), self.out_features)
        zeros = self.tensors.stored(
            "qzeros", len(scales), -(-self.out_features * encoding.bits // 32)
        )
        if self.config.has_lowered_zero_points:  # a zero point of 0 borrows from its neighbour
            zeros = zeros + (0x11111111 if encoding.bits == 4 else 0x01010101)
        zero_points = unpack_codes(zeros, encoding.bits).T[: self.out_features]
        codes = unpack_codes(self._block(words.T, 32 // encoding.bits), 8)
        if "g_idx" in self.tensors and not words.is_meta:
            group_size = self._group_size(self.in_features, len(scales))
            in_order = torch.arange(self.in_features) // group_size
            if (self.tensors.stored("g_idx", self.in_features) != in_order).any():
                raise self._error("has its groups out of order (desc_act), which is not supported")
        return self._matrix(encoding, codes, scales.T, zero_points)

    def _matrix(
        self, encoding: Encoding, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None
    ) -> QuantizedMatrix:
        """`codes` are the block's. The others are those of the whole matrix.

        The scales may be for the tensor, for each output, for groups or for blocks. If the block
        starts inside a group, it gets smaller groups, which repeat the same scales.
        """
        shape = scales.shape if scales.ndim == 2 else (scales.numel(), 1)
        height = self._group_size(self.out_features, shape[0])
        group_size = self._group_size(self.in_features, shape[1])
        if group_size % INPUT_ALIGNMENT and shape[1] > 1:
            raise self._error(f"has groups of {group_size} weights, not a multiple of 8")
        num_inputs = self.inputs.stop - self.inputs.start
        own_group_size = math.gcd(group_size, self.inputs.start) if shape[1] > 1 else num_inputs
        covering = _covering(self.outputs, height), _covering(self.inputs, group_size)

        def for_each_group(stored: Tensor) -> Tensor:
            by_output = _spread(stored, 0, self.outputs, height, 1)
            return _spread(by_output, 1, self.inputs, group_size, own_group_size)

        scales = for_each_group(_to_float(scales.reshape(shape)[covering]))
        if zero_points is not None:
            zero_points = for_each_group(zero_points.reshape(shape)[covering])
        return QuantizedMatrix(encoding, num_inputs, own_group_size, codes, scales, zero_points)

    def _block(self, codes: Tensor, inputs_per_element: int = 1) -> Tensor:
        return codes[self.outputs, _covering(self.inputs, inputs_per_element)]

    def _group_size(self, size: int, num_groups: int) -> int:
        if num_groups in (1, size):
            return size // num_groups
        stated = [each for each in self.config.group_sizes if -(-size // each) == num_groups]
        if size % num_groups == 0 and (not stated or size // num_groups in stated):
            return size // num_groups
        if len(stated) != 1:
            raise self._error(f"has {num_groups} scales along {size} weights, unlike its config")
        return stated[0]

    def _integer_encoding(self, num_words: int) -> Encoding:
        """A checkpoint may mix the two, so the shape decides."""
        return Encoding.INT8 if num_words == self._num_words(Encoding.INT8) else Encoding.INT4

    def _num_words(self, encoding: Encoding) -> int:
        return -(-self.in_features * encoding.bits // 32)

    def _whole(self, name: str) -> Tensor:
        return self.tensors.stored(name, self.out_features, self.in_features)

    def _error(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.tensors.prefix.removesuffix('.')} {fault}")


def _repack_awq(words: Tensor) -> Tensor:
    """From words of eight outputs, [in, out / 8], to bytes of two inputs, [out, in / 2].

    It transposes each block of 8 by 8 codes with operations on whole words. Unpacking them to
    bytes would take minutes for a large model.
    """
    num_inputs, num_words = words.shape
    if words.is_meta:  # where each operation is slow
        return words.new_empty(8 * num_words, -(-num_inputs // 2), dtype=torch.uint8)
    blocks = F.pad(words, (0, 0, 0, -num_inputs % 8))  # a copy, even with no padding
    for distance, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
        upper, lower = blocks.view(-1, 2, distance, num_words).unbind(1)
        differing = (upper >> 4 * distance ^ lower) & mask
        lower ^= differing
        upper ^= differing << 4 * distance
    by_output = blocks.view(-1, 8, num_words)[:, _AWQ_ORDER].permute(2, 1, 0).flatten()
    return by_output.view(torch.uint8).view(8 * num_words, -1)[:, : -(-num_inputs // 2)]


def _covering(wanted: slice, group_size: int) -> slice:
    """The groups that the wanted elements are in."""
    return slice(wanted.start // group_size, -(-wanted.stop // group_size))


def _spread(covering: Tensor, dim: int, wanted: slice, group_size: int, step: int) -> Tensor:
    """A value for each `step` of the wanted elements, from one for each group that covers them."""
    repeated = covering.repeat_interleave(group_size // step, dim)
    count = -(-(wanted.stop - wanted.start) // step)
    return repeated.narrow(dim, wanted.start % group_size // step, count)


def _to_float(scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:  # E8M0: only an exponent
        scales = scales.view(torch.float8_e8m0fnu)
    if scales.dtype in FLOAT_DTYPES[:3]:
        return scales
    return scales.to(torch.bfloat16 if scales.itemsize == 1 else torch.float32)


def _to_unsigned(values: Tensor) -> Tensor:
    return values.view(torch.uint8) ^ 128
