"""Compiles every kernel for cards that are not here. Triton must not be in its interpreter.

Each launch is turned into a compilation with the same arguments.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from eyrie.models import kernels
from eyrie.models.sampling import Draw
from eyrie.models.spec import Reach
from tests.kit.fused import FUSED
from tests.models.test_kernels import DECODING, PREFILL, attend, noise

shared_memory = {}


def compile_instead(kernel, *arguments, grid, warmup, **options):
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr}
    constants |= {name: None for name in kernel.arg_names if given[name] is None}
    types = {n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names}
    tuning = {name: value for name, value in options.items() if name not in types}
    for capability in sys.argv[1:]:
        target = GPUTarget("cuda", int(capability), 32)
        compiled = triton.compile(ASTSource(kernel, types, constants), target, tuning)
        name = f"{kernel.__name__} sm_{capability}"
        shared_memory[name] = max(shared_memory.get(name, 0), compiled.metadata.shared)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    placement, rows = replace(FUSED, dtype=torch.bfloat16), noise(2, 4096, dtype=torch.bfloat16)
    attend(placement, torch.bfloat16, DECODING, (32, 8, 128), Reach(window=6), True)
    attend(placement, torch.bfloat16, PREFILL, (32, 8, 128), Reach(block=8), False)
    kernels.rms_norm(rows, rows[0], 0.1)
    kernels.add_and_norm(rows, rows, rows[0], 0.1)
    kernels.gate(rows)
    kernels.sample(rows, [Draw(range(2), 1, 0.5, 0, 0)], placement)
    print(json.dumps(shared_memory))
