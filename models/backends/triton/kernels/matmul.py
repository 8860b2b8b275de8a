"""A matmul with quantised weights, which are dequantised tile by tile in registers.

Codes are decoded with integer operations, so no format needs hardware support.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.quantization.matrix import Encoding, Matrix, QuantizedMatrix

_FP8, _INT4, _FP4 = (tl.constexpr(int(e)) for e in (Encoding.FP8, Encoding.INT4, Encoding.FP4))


def matrix_arguments(weight: Matrix) -> dict[str, Any]:
    """The arguments of `load_weights`. A stack counts as one matrix with all the outputs."""
    if isinstance(weight, Tensor):
        assert weight.is_contiguous()
        absent = dict.fromkeys(("scales", "zero_points", "output_scales", "ENCODING"))
        return absent | {"codes": weight, "STRIDE": weight.shape[-1], "GROUP": 1}
    assert all(tensor.is_contiguous() for tensor in weight.tensors.values())
    return (dict.fromkeys(("zero_points", "output_scales")) | weight.tensors) | {
        "ENCODING": int(weight.encoding),
        "STRIDE": weight.codes.shape[-1],
        "GROUP": weight.group_size,
    }


def quantized_matmul(hidden: Tensor, weight: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    out_features, in_features = weight.shape
    rows = hidden.reshape(-1, in_features).contiguous()
    outputs = rows.new_empty(len(rows), out_features)
    # With few rows the kernel is bound by reading weights, so use many programs and long reads.
    tile_rows, columns, depth = (16, 32, 128) if len(rows) <= 32 else (64, 128, 64)
    _quantized_matmul[triton.cdiv(len(rows), tile_rows), triton.cdiv(out_features, columns)](
        rows,
        bias,
        outputs,
        len(rows),
        **matrix_arguments(weight),
        OUT=out_features,
        IN=in_features,
        ROWS=tile_rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_stages=2,
    )
    return outputs.view(*hidden.shape[:-1], out_features)


@triton.jit
def load_weights(
    codes,
    scales,
    zero_points,
    output_scales,
    output,
    depth,
    is_inside,
    ENCODING: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    IN: tl.constexpr,
):
    """A tile [inputs, outputs], with zeros outside the matrix."""
    if ENCODING is None:
        weights = tl.load(codes + output * STRIDE + depth, is_inside, 0.0)
    else:
        if ENCODING >= _INT4:
            pairs = tl.load(codes + output * STRIDE + depth // 2, is_inside, 0).to(tl.int32)
            code = pairs >> (depth % 2 * 4) & 15
        else:
            code = tl.load(codes + output * STRIDE + depth, is_inside, 0).to(tl.int32)
        group = output * ((IN + GROUP - 1) // GROUP) + depth // GROUP
        scale = tl.load(scales + group, is_inside, 0.0).to(tl.float32)
        if output_scales is not None:
            scale *= tl.load(output_scales + output + depth * 0, is_inside, 0.0)
        if ENCODING == _FP8:
            value = _decode_float(code, 4, 3)
        elif ENCODING == _FP4:
            value = _decode_float(code, 2, 1)
        elif zero_points is not None:
            value = (code - tl.load(zero_points + group, is_inside, 0).to(tl.int32)).to(tl.float32)
        else:
            value = (code - (8 if ENCODING == _INT4 else 128)).to(tl.float32)
        weights = value * scale
    return weights


@triton.jit
def _decode_float(code, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr):
    """The bits go in place as if the number were normal, and a subnormal one is then corrected."""
    bits: tl.constexpr = EXPONENT + MANTISSA
    bias: tl.constexpr = (1 << (EXPONENT - 1)) - 1
    fields = ((code & ((1 << bits) - 1)) << (23 - MANTISSA)) + ((127 - bias) << 23)
    normal = fields.to(tl.float32, bitcast=True)
    magnitude = tl.minimum(normal, 2 * normal - 2.0 / (1 << bias))
    return tl.where(code >> bits == 0, magnitude, -magnitude)


@triton.jit(do_not_specialize=["num_rows"])
def _quantized_matmul(
    rows,
    bias,
    outputs,
    num_rows,
    codes,
    scales,
    zero_points,
    output_scales,
    ENCODING: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, IN, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        values = tl.load(
            rows + row * IN + depth[None, :], (row < num_rows) & (depth[None, :] < IN), 0.0
        )
        is_inside = (column < OUT) & (depth[:, None] < IN)
        weights = load_weights(
            codes,
            scales,
            zero_points,
            output_scales,
            column,
            depth[:, None],
            is_inside,
            ENCODING,
            STRIDE,
            GROUP,
            IN,
        )
        total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < OUT, 0.0).to(tl.float32)
    tl.store(outputs + row * OUT + column, total, (row < num_rows) & (column < OUT))
