"""The C library as Python sees it. The structures are documented where `c/` defines them."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eyrie.models.backends.cpu.build import BuildError, build, processor_flags


def _fields(**kinds: Any) -> list[tuple[str, Any]]:
    return list(kinds.items())


class Matrix(Structure):
    _fields_ = _fields(
        panels=c_void_p,
        bias=c_void_p,
        format=c_int64,
        in_features=c_int64,
        out_features=c_int64,
        panel_bytes=c_int64,
        scales=c_void_p,
        zero_points=c_void_p,
        output_scales=c_void_p,
        scale_format=c_int64,
        group_size=c_int64,
        num_groups=c_int64,
        has_int8_inputs=c_int64,
        lora=c_void_p,
    )


class LoraUpdate(Structure):
    _fields_ = _fields(a=Matrix, b=Matrix, gains=c_void_p, scale=c_double, start=c_int64)


class LoraBatch(Structure):
    _fields_ = _fields(ids=c_void_p, active=c_void_p, num_ids=c_int64, num_active=c_int64)


class Lora(Structure):
    _fields_ = _fields(
        batch=POINTER(LoraBatch),
        updates=POINTER(LoraUpdate),
        num_adapters=c_int64,
        num_updates=c_int64,
    )


class Cache(Structure):
    _fields_ = _fields(
        pool=c_void_p,
        format=c_int64,
        page_stride=c_int64,
        page_size=c_int64,
        num_heads=c_int64,
        num_kv_heads=c_int64,
        head_dim=c_int64,
        latent_size=c_int64,
        window=c_int64,
        block=c_int64,
        is_bidirectional=c_int64,
        scale=c_double,
        is_shared=c_int64,
    )


class Batch(Structure):
    _fields_ = _fields(
        spans=c_void_p,
        tiles=c_void_p,
        pages=c_void_p,
        num_spans=c_int64,
        num_tiles=c_int64,
        num_tokens=c_int64,
        latest_keys=c_void_p,
    )


class RelativeBias(Structure):
    _fields_ = _fields(rows=c_void_p, extent=c_int64)


class RopeConfig(Structure):
    _fields_ = _fields(
        frequencies=c_void_p,
        axes=c_void_p,
        num_heads=c_int64,
        num_kv_heads=c_int64,
        head_dim=c_int64,
        scale=c_double,
        scaling_rate=c_double,
        scaling_period=c_int64,
        scaling_offset=c_int64,
    )


class CosSinBuffers(Structure):
    _fields_ = _fields(cos=c_void_p, sin=c_void_p)


class HeadNormParams(Structure):
    _fields_ = _fields(query_scale=c_void_p, key_scale=c_void_p, eps=c_double, value_scale=c_void_p)


class Layer(Structure):
    _fields_ = _fields(
        qkv=Matrix,
        out=Matrix,
        gate_up=Matrix,
        down=Matrix,
        input_scale=c_void_p,
        mlp_scale=c_void_p,
        eps=c_double,
        head_norms=HeadNormParams,
        cache=Cache,
        output_gate=Matrix,
    )


class DeltaNet(Structure):
    _fields_ = _fields(
        num_key_heads=c_int64,
        num_value_heads=c_int64,
        key_dim=c_int64,
        value_dim=c_int64,
        kernel_size=c_int64,
        taps=c_void_p,
        decay_rates=c_void_p,
        decay_biases=c_void_p,
        norm_scale=c_void_p,
        eps=c_double,
        matrices=c_void_p,
        inputs=c_void_p,
        max_drafts=c_int64,
    )


class DeltaLayer(Structure):
    _fields_ = _fields(dense=Layer, ba=Matrix, net=DeltaNet)


class StateBatch(Structure):
    _fields_ = _fields(spans=c_void_p, snapshots=c_void_p, num_spans=c_int64)


class SamplingParams(Structure):
    _fields_ = _fields(integers=c_void_p, floats=c_void_p)


class Drafter(Structure):
    _fields_ = _fields(
        layers=POINTER(Layer),
        num_layers=c_int64,
        rope=RopeConfig,
        embeddings=c_void_p,
        embedding_format=c_int64,
        fc=Matrix,
        feature_scale=c_void_p,
        final_scale=c_void_p,
        head=Matrix,
        vocabulary=c_void_p,
        norm_before_residual=c_int64,
        norm_output=c_int64,
        holds_window=c_int64,
    )


class ChainBuffers(Structure):
    _fields_ = _fields(
        attended=c_void_p,
        hidden=c_void_p,
        features=c_void_p,
        joined=c_void_p,
        layer_scratch=c_void_p,
        cos_sin=CosSinBuffers,
        positions=c_void_p,
    )


_ATTENDING = POINTER(Cache), POINTER(Batch)
_ROTATING = *_ATTENDING, POINTER(HeadNormParams), POINTER(CosSinBuffers), c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "resize_thread_pool": (c_int64,),
    "matmul": (POINTER(Matrix), c_void_p, c_int64, c_void_p, c_void_p),
    "batched_matmul": (POINTER(Matrix), c_int64, c_void_p, c_int64, c_void_p),
    "rms_norm": (c_void_p, c_void_p, c_double, c_int64, c_int64, c_void_p),
    "layer_norm": (c_void_p, c_void_p, c_void_p, c_double, c_int64, c_int64, c_void_p),
    "silu_and_mul": (c_void_p, c_int64, c_int64, c_void_p),
    "norm_and_add": (*[c_void_p] * 3, c_double, c_void_p, c_int64, c_int64, c_void_p),
    "gelu_and_mul": (c_void_p, c_int64, c_int64, c_void_p),
    "soft_cap": (c_void_p, c_int64, c_int64, c_double),
    "gelu": (c_void_p, c_int64, c_int64, c_void_p),
    "store_and_attend": (*_ATTENDING, POINTER(RelativeBias), *[c_void_p] * 4),
    "compute_cos_sin": (POINTER(RopeConfig), c_void_p, c_int64, POINTER(CosSinBuffers)),
    "rope_and_store": _ROTATING,
    "rope_and_attend": (*_ROTATING, c_void_p),
    "run_layers": (
        POINTER(Layer),
        c_int64,
        POINTER(Batch),
        POINTER(CosSinBuffers),
        *[c_void_p] * 3,
    ),
    "delta_net": (POINTER(DeltaNet), POINTER(StateBatch), *[c_void_p] * 4),
    "run_delta_layers": (
        *(POINTER(DeltaLayer), c_int64, POINTER(StateBatch), c_int64),
        *[c_void_p] * 4,
    ),
    "sample": (c_void_p, c_int64, c_int64, c_void_p, POINTER(SamplingParams), c_int64, c_void_p),
    "draft_attend": (*map(POINTER, (Drafter, Batch, ChainBuffers)), c_void_p, c_void_p),
    "draft_chain": (
        *map(POINTER, (Drafter, Batch, ChainBuffers, SamplingParams)),
        *(c_int64, c_void_p, c_void_p),
    ),
}


class Library(ctypes.CDLL):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.panel_width = c_int64.in_dll(self, "panel_width").value
        self.tile_queries = c_int64.in_dll(self, "tile_queries").value
        self.sums_pairs = bool(c_int64.in_dll(self, "sums_pairs").value)
        for name, arguments in _FUNCTIONS.items():
            function = getattr(self, name)
            function.argtypes, function.restype = arguments, None


@cache
def obstacle() -> str | None:
    """The reason why the kernels cannot run here, or None if they can."""
    try:
        _load()
    except (BuildError, OSError) as error:
        return str(error)
    return None


def panel_width() -> int:
    """The number of a matmul's outputs that are computed side by side."""
    return _load().panel_width


def tile_queries() -> int:
    """The number of queries that share one reading of their keys."""
    return _load().tile_queries


@cache
def library() -> Library:
    """The library with as many threads as torch has. They inherit the first caller's priority."""
    _load().resize_thread_pool(torch.get_num_threads())
    return _load()


@cache
def _load() -> Library:
    return Library(build(processor_flags()))


def address(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """The address of a tensor, after checking that it is contiguous and has this shape and type."""
    is_plain = tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous()
    if is_plain and tensor.shape == shape:
        return tensor.data_ptr()
    raise ValueError(
        f"a kernel needs contiguous {dtype} {list(shape)} on the CPU, "
        f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
    )
