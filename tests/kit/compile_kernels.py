"""Compiles every kernel for GPUs that are not here. Triton must not be in its interpreter.

    python -m tests.kit.compile_kernels [--rare] 80 90 100

Each launch is turned into a compilation with the same arguments. It prints, as JSON, the kernels
that the Triton backend has, and what each compilation needs.
"""

import json
import re
import sys
from dataclasses import replace
from importlib import import_module
from pkgutil import walk_packages

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from eyrie.models.attention import QKV, AttentionInputs, CacheAccess, HeadNorms, Span
from eyrie.models.backends import triton as triton_backend
from eyrie.models.backends.lora import LoraUpdate
from eyrie.models.backends.select import select_backend
from eyrie.models.backends.triton.kernels import elementwise, moe, sampling
from eyrie.models.kv_cache import AttentionRange, HeadShape, KVCacheSpec
from eyrie.models.sampling import SamplingMetadata, SamplingTensors
from tests.kit import delta_net
from tests.kit.attention import allocate, attend_to_shared_kv
from tests.kit.matrices import random_matrix
from tests.kit.triton_device import TRITON

BFLOAT16 = replace(TRITON, dtype=torch.bfloat16)
FP8 = BFLOAT16.with_kv_cache_dtype("fp8")
QWEN3_8B = KVCacheSpec(HeadShape(32, 8, 128))
LARGE_3 = KVCacheSpec(HeadShape(128, 1, 576), latent_size=512)
HIDDEN = torch.zeros(2, 4096, dtype=torch.bfloat16)
DRAWS = [SamplingMetadata(range(2), 1, 0.5, 0, 0)]


def launch_usual():
    """Every kernel at least once. Attention is for Qwen3-8B, with each size of tile."""
    attend(BFLOAT16, QWEN3_8B)
    attend(FP8, QWEN3_8B, num_tokens=1)
    two_way = QWEN3_8B._replace(attention_range=AttentionRange(window=512), is_bidirectional=True)
    attend(BFLOAT16, two_way, num_tokens=1, has_rope=False, extent=512)
    attend(BFLOAT16, LARGE_3, has_rope=False)
    delta_net.run_batches(BFLOAT16, delta_net.PUBLISHED, batches=delta_net.BATCHES[:1])
    elementwise.add_and_norm(HIDDEN, HIDDEN, HIDDEN[0], 0.1)
    elementwise.silu_and_mul(HIDDEN)
    elementwise.soft_cap(HIDDEN, 30)
    select_backend(BFLOAT16).sample(HIDDEN, DRAWS)
    multiply_experts(1)
    multiply_quantized("int4 with zero points", 1)
    a, bias = torch.ones(16, 4096), torch.ones(4096)
    dora = {1: [LoraUpdate(0, a, a.T, 2.0, gains=bias)]}
    select_backend(BFLOAT16).adapt_linear(torch.clone, bias, dora)(HIDDEN)


def launch_rare():
    """The other variants: each kind of cache and of matrix, at published models' sizes."""
    window, float16 = AttentionRange(window=1024), replace(TRITON, dtype=torch.float16)
    qwen3_5, gemma4 = KVCacheSpec(HeadShape(24, 4, 256)), HeadShape(32, 4, 512)
    attend(FP8, QWEN3_8B)
    attend(float16.with_kv_cache_dtype("fp8_e5m2"), QWEN3_8B._replace(attention_range=window))
    attend(BFLOAT16, KVCacheSpec(HeadShape(40, 8, 128), AttentionRange(block=8192)))  # Llama 4
    attend(BFLOAT16, KVCacheSpec(HeadShape(64, 4, 128), window, is_bidirectional=True))
    attend(BFLOAT16, KVCacheSpec(HeadShape(64, 8, 128)), has_rope=False, extent=1024)  # Inkling
    attend(TRITON, KVCacheSpec(HeadShape(9, 3, 64)))  # SmolVLM in float32
    attend(TRITON, QWEN3_8B)
    for device_config in BFLOAT16, FP8:
        attend(device_config, qwen3_5)
        attend_to_shared_kv(device_config, gemma4, [Span(0, 1, [0])])
    for device_config in FP8, TRITON:
        attend(device_config, LARGE_3, has_rope=False)
    elementwise.rms_norm(HIDDEN, HIDDEN[0], 0.1)
    elementwise.norm_and_add(HIDDEN, HIDDEN, HIDDEN[0], 0.1, HIDDEN[0, :1])
    elementwise.gelu_and_mul(HIDDEN)
    params = SamplingTensors.of(DRAWS, BFLOAT16)
    sampling._choose(HIDDEN, torch.arange(4096), params, params.floats, 1)
    for count in 512, 2048:  # with 1, one for each shape of tile
        multiply_experts(count)
    multiply_experts(2048, random_matrix("fp4", 256, 256, 128).map(lambda t: t[None]), 256)
    for kind in "int4 with zero points", "fp8", "fp4":
        for count in 1, 64:
            multiply_quantized(kind, count)


def attend(device_config, cache, num_tokens=256, has_rope=True, extent=0):
    """A batch of 256 tokens has a launch for short spans, and one for long ones."""
    kv, (num_heads, num_kv_heads, head_dim) = allocate(device_config, [cache], 16, 16), cache.heads
    heads = device_config.put(torch.zeros(num_tokens, cache.heads.num_qkv_heads, head_dim))

    def forward(metadata, heads):
        if has_rope:
            norms = HeadNorms(heads[0, 0], heads[0, 0], 0.1)
            return [metadata[0].attend(0, QKV(heads, num_heads, norms, (heads, heads)))]
        queries, keys, values = heads.split([num_heads, num_kv_heads, num_kv_heads], 1)
        bias = heads.new_empty(num_tokens, num_heads, extent) if extent else None
        inputs = AttentionInputs(queries, keys, None if cache.latent_size else values, 0.1, bias)
        return [metadata[0].store_and_attend(0, inputs)]

    access = CacheAccess(kv, [Span(0, num_tokens, range(16))])
    select_backend(device_config).make_runner(forward)([access], heads)


def multiply_experts(count, stack=None, in_features=2048):
    own = torch.empty(128, 1536, 2048, dtype=torch.bfloat16, device="meta")  # Qwen3-30B-A3B's
    choices = own.new_empty(count, 8, dtype=torch.int64)
    groups = moe.group_by_expert(choices, len(own), own.new_empty((), dtype=torch.int32))
    moe.grouped_matmul(own.new_empty(count, 8, in_features), stack or own, groups)


def multiply_quantized(kind, count):
    linear = select_backend(BFLOAT16).make_linear(random_matrix(kind, 256, 256, 128), None)
    linear(HIDDEN.new_empty(count, 256))


def find_kernels():
    """The backend's Triton functions, without those that another of them calls."""
    modules = walk_packages(triton_backend.__path__, f"{triton_backend.__name__}.")
    members = (each for module in modules for each in vars(import_module(module.name)).values())
    functions = [each for each in members if isinstance(each, JITFunction)]
    named = (f.fn.__globals__.get(name) for f in functions for name in f.fn.__code__.co_names)
    called = [each for each in named if isinstance(each, JITFunction)]
    return sorted({*map(name_of, functions)} - {*map(name_of, called)})


def name_of(kernel):
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: None
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def compile_launches(capabilities, workloads):
    results, run = {}, JITFunction.run

    def compile_instead(kernel, *arguments, **options):
        for capability in capabilities:
            triton.runtime.driver.set_active(AbsentGpu(capability))
            compiled = run(kernel, *arguments, **options | {"warmup": True})
            ttgir = compiled.asm["ttgir"]
            # A pipelined load of a matrix has a ring of buffers: [buffers, rows, columns].
            rings = re.findall(r"local_alloc.*memdesc<(\d+)x\d+x\d+x", ttgir)
            results[compiled.hash] = {
                "kernel": name_of(kernel),
                "capability": capability,
                "constants": {
                    name: str(value) for name, value in options.items() if name.isupper()
                },
                "shared_bytes": compiled.metadata.shared,
                "tensor_memory_columns": compiled.metadata.tmem_size or 0,
                "num_buffers": max(map(int, rings), default=0),
                "warp_layouts": re.findall(r"nvidia_mma<.*warpsPerCTA = (\[.*?\])", ttgir),
                "has_wgmma": "wgmma" in compiled.asm["ptx"],
            }

    JITFunction.run = compile_instead
    for launch in workloads:
        launch()
    return list(results.values())


if __name__ == "__main__":
    capabilities = [int(word) for word in sys.argv[1:] if word != "--rare"]
    workloads = [launch_usual, launch_rare] if "--rare" in sys.argv else [launch_usual]
    compiled = compile_launches(capabilities, workloads)
    print(json.dumps({"kernels": find_kernels(), "compiled": compiled}))
