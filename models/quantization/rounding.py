"""Quantises a matrix as it is loaded, for `--quantization`."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.quantization.matrix import Encoding, Matrix, QuantizedMatrix, concatenate

Quantization = Literal["int8", "fp8"]

FP8_MAX = 448.0
_INT8_GROUP = 32  # with one scale for a whole row, a small decoder loses ten times as much
_CHUNK_WEIGHTS = 1 << 22  # bounds the float32 copies


def quantize(weight: Tensor, quantization: Quantization) -> Matrix:
    round_chunk = _to_int8 if quantization == "int8" else _to_fp8
    chunks = weight.split(max(1, _CHUNK_WEIGHTS // weight.shape[1]))
    return concatenate([round_chunk(chunk.float()) for chunk in chunks])


def quantized_bytes(weight: Tensor, quantization: Quantization) -> int:
    out_features, in_features = weight.shape[:-1].numel(), weight.shape[-1]
    scale_bytes = 2 * -(-in_features // _INT8_GROUP) if quantization == "int8" else 4
    return out_features * (in_features + scale_bytes)


def round_to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in FP8, and the scale [rows, 1] that restores it."""
    scales = (rows.abs().amax(-1, keepdim=True).float() / FP8_MAX).clamp_(min=1e-30)
    return (rows / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales


def _to_int8(weight: Tensor) -> QuantizedMatrix:
    in_features = weight.shape[1]
    groups = F.pad(weight, (0, -in_features % _INT8_GROUP)).unflatten(1, (-1, _INT8_GROUP))
    scales = (groups.abs().amax(-1) / 127).clamp_(min=1e-30).bfloat16()
    codes = (groups / scales[..., None]).round_().clamp_(-127, 127).add_(128).to(torch.uint8)
    return QuantizedMatrix(
        Encoding.INT8, in_features, _INT8_GROUP, codes.flatten(1)[:, :in_features], scales
    )


def _to_fp8(weight: Tensor) -> QuantizedMatrix:
    (codes, scales), in_features = round_to_fp8(weight), weight.shape[1]
    return QuantizedMatrix(Encoding.FP8, in_features, in_features, codes.view(torch.uint8), scales)
