"""Quantised copies of a checkpoint, each with a dequantised copy for transformers to load.

The compressed-tensors library rounds every matrix, and writes its own formats. The other formats
hold the same numbers, packed here.
"""

import json
import re
import shutil
from functools import partial

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

_NOT_LINEAR = re.compile(r"embed|lm_head|mlp\.gate\.|router")


class Rounded:
    """One matrix, rounded by one of the library's schemes."""

    def __init__(self, weight, scheme):
        self.scheme, args = scheme, scheme.weights
        height, width = args.block_structure or (1, args.group_size or weight.shape[1])
        if args.strategy == "tensor":
            height = len(weight)
        padded = F.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        self.global_scale = None
        if args.strategy == "tensor_group":
            self.global_scale = generate_gparam(weight.min(), weight.max())
        limits = blocks.amin((1, 3)), blocks.amax((1, 3))
        scale, zero_point = calculate_qparams(*limits, args, self.global_scale)
        self.scale = (
            scale.float() if scale.itemsize < 4 or args.type == "float" else scale.half().float()
        )
        self.zero_point, self.weight = zero_point, weight

        def spread(by_block):
            by_weight = by_block.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
            return by_weight[: len(weight), : weight.shape[1]]

        self.values = quantize(weight, self.scale, zero_point, args, global_scale=self.global_scale)
        step = spread(self.scale if self.global_scale is None else self.scale / self.global_scale)
        self.dequantized = (self.values.float() - spread(zero_point)) * step

    def compress(self, format):
        state = {"weight": self.weight, "weight_scale": self.scale}
        state["weight_zero_point"] = self.zero_point
        if self.global_scale is not None:
            state["weight_global_scale"] = self.global_scale
        return BaseCompressor.get_value_from_registry(format).compress(state, self.scheme)

    def unsigned(self):
        """The codes [in, out] and the zero points [groups, out], as AWQ and GPTQ count them."""
        middle = 1 << self.scheme.weights.num_bits - 1
        return self.values.T.long() + middle, self.zero_point.T.long() + middle


def pack(codes, bits=4, order=None):
    """Words along the last axis."""
    per_word = 32 // bits
    words = codes.unflatten(-1, (-1, per_word))[..., order or list(range(per_word))]
    return (words << bits * torch.arange(per_word)).sum(-1).int()


def as_fp8(rounded, name="weight_scale_inv"):
    scale = rounded.scale.squeeze() if rounded.scale.numel() == 1 else rounded.scale
    return {"weight": rounded.values.to(torch.float8_e4m3fn), name: scale}


def as_awq(rounded):
    codes, zero_points = (pack(each, order=[0, 2, 4, 6, 1, 3, 5, 7]) for each in rounded.unsigned())
    return {"qweight": codes, "qzeros": zero_points, "scales": rounded.scale.T.half()}


def as_gptq(rounded, is_v2=False):
    (codes, zero_points), args = rounded.unsigned(), rounded.scheme.weights
    ones = 0 if is_v2 else pack(torch.ones_like(zero_points), args.num_bits)
    return {
        "qweight": pack(codes.T, args.num_bits).T,
        "qzeros": pack(zero_points, args.num_bits) - ones,
        "scales": rounded.scale.T.half(),
        "g_idx": torch.arange(len(codes), dtype=torch.int32) // (args.group_size or len(codes)),
    }


def as_modelopt(rounded):
    stored = rounded.compress("nvfp4-pack-quantized")
    scales = {"weight_scale": stored["weight_scale"], "weight_scale_2": 1 / rounded.global_scale[0]}
    return {"weight": stored["weight_packed"], **scales}


def scheme_of(preset, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    return scheme


def compressed(preset, format, **changes):
    scheme = scheme_of(preset, **changes)
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return scheme, partial(Rounded.compress, format=format), config


def formats(group_size=16, block=(24, 24)):
    """For each format: the scheme, a function that gives a module's tensors, and the config."""
    groups, gptq = {"group_size": group_size}, {"quant_method": "gptq", "group_size": group_size}
    return {
        "fp8 by tensor": (
            scheme_of("FP8"),
            partial(as_fp8, name="weight_scale"),
            {"quant_method": "fp8"},
        ),
        "fp8 by block": (
            scheme_of("FP8_BLOCK", block_structure=list(block)),
            as_fp8,
            {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block},
        ),
        "FP8_DYNAMIC": compressed("FP8_DYNAMIC", "float-quantized"),
        "FP8_BLOCK": compressed("FP8_BLOCK", "float-quantized", block_structure=list(block)),
        "W8A8": compressed("W8A8", "int-quantized"),
        "W8A8, asymmetric": compressed("W8A8", "int-quantized", symmetric=False),
        "W8A16": compressed("W8A16", "pack-quantized", strategy="group", **groups),
        "W4A16": compressed("W4A16", "pack-quantized", **groups),
        "W4A16_ASYM": compressed("W4A16_ASYM", "pack-quantized", **groups),
        "NVFP4": compressed("NVFP4", "nvfp4-pack-quantized"),
        "MXFP4": compressed("MXFP4", "mxfp4-pack-quantized"),
        "modelopt": (
            scheme_of("NVFP4"),
            as_modelopt,
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        ),
        "modelopt fp8": (
            scheme_of("FP8"),
            partial(as_fp8, name="weight_scale"),
            {"quant_method": "modelopt", "quant_algo": "FP8"},
        ),
        "fbgemm_fp8": (
            scheme_of("FP8_DYNAMIC"),
            partial(as_fp8, name="weight_scale"),
            {"quant_method": "fbgemm_fp8"},
        ),
        "awq": (
            scheme_of("W4A16_ASYM", **groups),
            as_awq,
            {"quant_method": "awq", "version": "GEMM", **groups},
        ),
        "gptq": (scheme_of("W4A16_ASYM", **groups), as_gptq, gptq | {"bits": 4, "desc_act": False}),
        "gptq, 8 bits": (
            scheme_of("W8A16", strategy="group", **groups),
            as_gptq,
            gptq | {"bits": 4, "dynamic": {"+:.*": {"bits": 8}}},
        ),
        "gptq_v2": (
            scheme_of("W4A16_ASYM", **groups),
            partial(as_gptq, is_v2=True),
            gptq | {"checkpoint_format": "gptq_v2"},
        ),
    }


FORMATS = formats()


def write_quantized(source, folder, format, skip=_NOT_LINEAR):
    """Returns both folders. A matrix whose shape does not suit the format stays as it is."""
    (scheme, to_tensors, config), stored, dequantized = format, {}, {}
    for path in source.glob("*.safetensors"):
        dequantized |= load_file(path)
    for name, tensor in dequantized.items():
        width = scheme.weights.group_size
        fits = tensor.ndim >= 2 and not (
            width and (tensor.shape[-1] % width or tensor.shape[-2] % 8)
        )
        if fits and tensor.ndim == 2 and name.endswith(".weight") and not skip.search(name):
            rounded = Rounded(tensor.float(), scheme)
            stored |= {name.removesuffix("weight") + n: t for n, t in to_tensors(rounded).items()}
            dequantized[name] = rounded.dequantized
        elif tensor.ndim == 3 and ".experts." in name and to_tensors is as_fp8:
            experts = [Rounded(each.float(), scheme) for each in tensor]
            stored[name] = torch.stack([e.values for e in experts]).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = torch.stack([e.scale for e in experts])
            dequantized[name] = torch.stack([e.dequantized for e in experts])
        else:
            stored[name] = tensor
    folders = folder / "quantized", folder / "dequantized"
    for each, tensors in zip(folders, (stored, dequantized), strict=True):
        shutil.copytree(source, each, ignore=shutil.ignore_patterns("*.safetensors*", "onnx"))
        save_file({n: t.contiguous() for n, t in tensors.items()}, each / "model.safetensors")
    raw = json.loads((source / "config.json").read_text())
    (folders[0] / "config.json").write_text(json.dumps(raw | {"quantization_config": config}))
    return folders
