"""Random quantised matrices, in which every code occurs."""

import torch

from eyrie.models.quantization.matrix import Encoding, QuantizedMatrix

KINDS = {
    "int8": (Encoding.INT8, torch.bfloat16, False),
    "int8 with zero points": (Encoding.INT8, torch.float16, True),
    "fp8": (Encoding.FP8, torch.float32, False),
    "int4": (Encoding.INT4, torch.float16, False),
    "int4 with zero points": (Encoding.INT4, torch.bfloat16, True),
    "fp4": (Encoding.FP4, torch.bfloat16, False),
}


def random_matrix(kind, out_features, in_features, group_size, seed=0):
    """Its products with normal inputs are near 1 in size."""
    (encoding, dtype, has_zero_points), generator = KINDS[kind], torch.Generator().manual_seed(seed)

    def random_bytes(limit, *shape):
        return torch.randint(limit, shape, generator=generator, dtype=torch.uint8)

    codes = random_bytes(256, out_features, -(-in_features * encoding.bits // 8))
    if encoding is Encoding.FP8:
        codes[codes & 127 == 127] = 0  # these two are NaN
    shape = out_features, -(-in_features // group_size)
    sizes = 0.5 + torch.rand(shape, generator=generator)
    return QuantizedMatrix(
        encoding,
        in_features,
        group_size,
        codes,
        (sizes / (1 << encoding.bits - 1) / in_features**0.5).to(dtype),
        random_bytes(1 << encoding.bits, *shape) if has_zero_points else None,
        sizes[:, 0].clone() if encoding is Encoding.FP4 else None,
    )
