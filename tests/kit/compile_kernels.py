"""Compiles every kernel for GPUs that are not here. Triton must not be in its interpreter.

Each launch is turned into a compilation with the same arguments.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from eyrie.models.backends.lora import LoraUpdate
from eyrie.models.backends.select import select_backend
from eyrie.models.backends.triton.kernels import elementwise, moe, sampling
from eyrie.models.kv_cache import AttentionRange, HeadShape, KVCacheSpec
from eyrie.models.sampling import SamplingMetadata, SamplingTensors
from tests.kit import delta_net
from tests.kit.attention import attend_to_shared_kv, attend_without_rope
from tests.kit.matrices import random_matrix
from tests.kit.triton_device import TRITON
from tests.models.backends.test_triton import DECODING, PREFILL, attend, noise

shared_memory = {}


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: None
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def compile_instead(kernel, *arguments, run=JITFunction.run, **options):
    for capability in sys.argv[1:]:
        triton.runtime.driver.set_active(AbsentGpu(int(capability)))
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        name = f"{kernel.__name__} sm_{capability}"
        shared_memory[name] = max(shared_memory.get(name, 0), compiled.metadata.shared)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    device_config, hidden = (
        replace(TRITON, dtype=torch.bfloat16),
        noise(2, 4096, dtype=torch.bfloat16),
    )
    attend(device_config, torch.bfloat16, DECODING, (32, 8, 128), AttentionRange(window=6), True)
    attend(device_config, torch.bfloat16, PREFILL, (32, 8, 128), AttentionRange(block=8), False)
    large_3, inkling = HeadShape(128, 1, 576), HeadShape(64, 8, 128)
    for each in device_config, TRITON:
        attend_without_rope(each, KVCacheSpec(large_3, latent_size=512), 0, [DECODING])
    attend_without_rope(device_config, KVCacheSpec(inkling), 1024, [PREFILL])
    two_way = KVCacheSpec(HeadShape(32, 8, 128), AttentionRange(window=6), is_bidirectional=True)
    attend_without_rope(device_config, two_way, 0, [DECODING])
    attend(device_config, torch.bfloat16, PREFILL, (24, 4, 256), AttentionRange(), True)  # Qwen3.5
    delta_net.run_batches(device_config, delta_net.PUBLISHED, batches=delta_net.BATCHES[:1])
    attend_to_shared_kv(device_config, HeadShape(32, 4, 512), DECODING)  # Gemma 4 31B
    elementwise.rms_norm(hidden, hidden[0], 0.1)
    elementwise.add_and_norm(hidden, hidden, hidden[0], 0.1)
    elementwise.norm_and_add(hidden, hidden, hidden[0], 0.1, hidden[0, :1])
    elementwise.silu_and_mul(hidden)
    elementwise.gelu_and_mul(hidden)
    elementwise.soft_cap(hidden, 30)
    select_backend(device_config).sample(hidden, [SamplingMetadata(range(2), 1, 0.5, 0, 0)])
    stack = torch.empty(128, 1536, 2048, dtype=torch.bfloat16, device="meta")  # Qwen3-30B-A3B's
    for count in (1, 512, 2048):  # one for each shape of tile
        groups = moe.group_by_expert(stack.new_empty(count, 8, dtype=torch.int64), len(stack))
        moe.grouped_matmul(stack.new_empty(count, 8, 2048), stack, groups)
    backend = select_backend(device_config)
    params = SamplingTensors.of([SamplingMetadata(range(2), 1, 0.5, 0, 0)], device_config)
    sampling._choose(hidden, torch.arange(4096), params, params.floats, 1)
    for kind in "int4 with zero points", "fp8", "fp4":
        matrix = random_matrix(kind, 256, 256, 128)
        for count in (1, 64):
            backend.make_linear(matrix, None)(hidden.new_empty(count, 256))
    moe.grouped_matmul(stack.new_empty(2048, 8, 256), matrix.map(lambda t: t[None]), groups)
    a, bias = torch.ones(16, 4096), torch.ones(4096)
    dora = {1: [LoraUpdate(0, a, a.T, 2.0, gains=bias)]}
    backend.adapt_linear(torch.clone, bias, dora)(hidden)
    print(json.dumps(shared_memory))
