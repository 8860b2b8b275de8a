"""Reads a checkpoint's `quantization_config`, and refuses what Eyrie could not load.

The config does not say which modules are quantised. Its lists of exceptions are often wrong, so
each module's own tensors decide that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from eyrie.models.errors import CheckpointError

Section = Mapping[str, Any]

MODELOPT_FILE = "hf_quant_config.json"
_COMPRESSED_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    # Of groups and blocks. A scale's shape alone does not give the size if the last one is short.
    group_sizes: frozenset[int] = frozenset()
    has_lowered_zero_points: bool = False  # GPTQ's first format stores each of them minus one


def read_quantization(
    config: Section, modelopt_file: Section | None = None
) -> QuantizationConfig | None:
    """`config` is config.json. Early ModelOpt checkpoints have their settings in another file."""
    sections = config, config.get("text_config"), config.get("transformer_layer_config")
    found = (
        section.get(key)
        for section in sections
        if isinstance(section, Mapping)
        for key in ("quantization_config", "compression_config", "quantization")
    )
    scheme = next(filter(None, found), None)
    if modelopt_file:
        scheme = {**modelopt_file, "quant_method": "modelopt"}
    if scheme is None:
        return None
    method = scheme.get("quant_method") if isinstance(scheme, Mapping) else scheme
    method = str(method or "a method that is not stated").lower()
    if method not in _READERS or not isinstance(scheme, Mapping):
        raise CheckpointError(
            f"it is quantised with {method}, which is not supported; use a checkpoint in "
            f"{', '.join(_READERS)}, or a 16-bit one with --quantization"
        )
    return _READERS[method](scheme)


def _require(method: str, section: Section, key: str, *allowed: object) -> None:
    """The first allowed value is the default."""
    value = section.get(key) or allowed[0]
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        advice = ", ".join(str(each) for each in allowed if each)
        raise CheckpointError(
            f"it is quantised with {method} and {key}={value!r}, which is not supported"
            + (f"; supported: {advice}" if advice else f"; use a checkpoint made without {key}")
        )


def _sizes(method: str, *sizes: int | None) -> frozenset[int]:
    """A size of -1 or None means that a scale covers a whole row."""
    stated = frozenset(size for size in sizes if size and size > 0)
    if odd := [size for size in stated if size % 8 and size > 1]:
        raise CheckpointError(f"its {method} groups have {odd[0]} weights, not a multiple of 8")
    return stated


def _read_fp8(scheme: Section) -> QuantizationConfig:
    _require("fp8", scheme, "fmt", "e4m3")
    return QuantizationConfig("fp8", _sizes("fp8", *scheme.get("weight_block_size") or ()))


def _read_compressed_tensors(scheme: Section) -> QuantizationConfig:
    method, sizes = "compressed-tensors", []
    _require(method, scheme, "transform_config", None)
    _require(f"{method}' sparsity", scheme.get("sparsity_config") or {}, "format", "dense")
    for group in (scheme.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _require(method, group if group.get("format") else scheme, "format", *_COMPRESSED_FORMATS)
        _require(method, weights, "num_bits", 8, 4)
        _require(method, weights, "type", "int", "float")
        _require(method, weights, "actorder", None, "weight", "static")
        if any("embed" in target.lower() for target in group.get("targets") or ()):
            raise CheckpointError("its embeddings are quantised, which is not supported")
        block = weights.get("block_structure") or ()
        sizes += [
            weights.get("group_size"),
            *(block.split("x") if isinstance(block, str) else block),
        ]
    return QuantizationConfig(method, _sizes(method, *(int(size) for size in sizes if size)))


def _read_modelopt(scheme: Section) -> QuantizationConfig:
    scheme = {"quant_algo": "not stated", **scheme, **scheme.get("quantization", {})}
    _require("modelopt", scheme, "quant_algo", "fp8", "fp8_per_channel_per_token", "nvfp4")
    return QuantizationConfig("modelopt", _sizes("modelopt", scheme.get("group_size")))


def _read_awq(scheme: Section) -> QuantizationConfig:
    for key, allowed in ("bits", 4), ("w_bit", 4), ("version", "gemm"), ("format", "gemm"):
        _require("awq", scheme, key, allowed)
    return QuantizationConfig("awq", _sizes("awq", scheme.get("group_size")))


def _read_gptq(scheme: Section) -> QuantizationConfig:
    exceptions = [each for each in (scheme.get("dynamic") or {}).values() if each]
    sections = [scheme, *({**scheme, **each} for each in exceptions)]
    for section in sections:
        _require("gptq", section, "bits", 4, 8)
        _require("gptq", section, "pack_dtype", "int32")
        # In these two cases, the order of quantisation leaves the groups as they are.
        if not section.get("static_groups") and section.get("group_size") != -1:
            _require("gptq", section, "desc_act", None)
    key = "checkpoint_format" if "checkpoint_format" in scheme else "format"
    _require("gptq", scheme, key, "gptq", "gptq_v2")
    _require("gptq", scheme, "is_marlin_format", None)
    sizes = _sizes("gptq", *(section.get("group_size") for section in sections))
    return QuantizationConfig("gptq", sizes, str(scheme.get(key)).lower() != "gptq_v2")


_READERS: dict[str, Callable[[Section], QuantizationConfig]] = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "modelopt": _read_modelopt,
    "awq": _read_awq,
    "gptq": _read_gptq,
}
