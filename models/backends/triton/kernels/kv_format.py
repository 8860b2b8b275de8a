"""Loads and stores the KV cache's elements, whose type may be narrower than the activations'.

Triton has no E4M3 before compute capability 8.9, so the kernels are given an FP8 pool as bytes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

_FP8_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def pool_arguments(pool: Tensor) -> dict[str, Any]:
    """`FP8` is the number of bits in the mantissa, or 0 for a wider type."""
    mantissa = _FP8_MANTISSAS.get(pool.dtype, 0)
    elements = pool.view(torch.uint8) if mantissa else pool
    return {"pool": elements, "SLOT": pool.stride(0), "FP8": mantissa}


@triton.jit
def load_kv(pointers, mask, FP8: tl.constexpr):
    """FP8 comes as float16, which holds it exactly. It is still to be multiplied by its scale."""
    if FP8 == 0:
        elements = tl.load(pointers, mask, 0.0)
    elif FP8 == 2:  # the upper half of a float16
        elements = (tl.load(pointers, mask, 0).to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif cuda_capability_geq(8, 9):
        elements = tl.load(pointers, mask, 0).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Adding the sign to itself moves it past float16's extra bit of exponent, whose bias is 8
        # more than E4M3's.
        code = tl.load(pointers, mask, 0).to(tl.int16)
        elements = ((code + (code & 0x80)) << 7).to(tl.float16, bitcast=True) * 256
    return elements


@triton.jit
def store_kv(pointers, elements, fp8_factor, mask, FP8: tl.constexpr):
    """`elements` are float32. They saturate, since an infinite key would make every score NaN."""
    if FP8:
        tl.store(pointers, _round_to_fp8(elements * fp8_factor, FP8), mask)
    elif pointers.dtype.element_ty == tl.float16:
        tl.store(pointers, tl.clamp(elements, -65504.0, 65504.0), mask)
    else:
        tl.store(pointers, elements, mask)


@triton.jit
def _round_to_fp8(elements, MANTISSA: tl.constexpr):
    """To the nearest code, with ties to even."""
    bias: tl.constexpr = (1 << (6 - MANTISSA)) - 1
    dropped: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(tl.abs(elements), 448.0 if MANTISSA == 3 else 57344.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    bits += (bits >> dropped & 1) + ((1 << (dropped - 1)) - 1)
    normal = (bits >> dropped) - ((127 - bias) << MANTISSA)
    # In this sum, float32's last place is the step between subnormal codes.
    subnormal = (magnitude + (1 << (dropped + 1 - bias))).to(tl.int32, bitcast=True) & 0x7F
    sign = elements.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(magnitude < 2.0 / (1 << bias), subnormal, normal) | sign).to(tl.uint8)
