"""Sampling against the CPU's, and the bisection for its filters beside torch's ways."""

from functools import partial

import torch

from eyrie.models import sampling
from eyrie.models.backends.triton.kernels import filters
from eyrie.models.backends.triton.kernels.sampling import sample
from eyrie.models.device import DeviceConfig
from eyrie.models.sampling import SamplingMetadata, SamplingTensors
from gpu_checks.bench import Bench
from gpu_checks.random_models import qwen3_8b

_TOP_K = 20
_SETTINGS = {  # temperature, top_p and top_k
    "greedy": (0, 1, 0),
    "no filter": (1, 1, 0),
    "top_k": (0.7, 1, _TOP_K),
    "top_p": (0.7, 0.9, 0),
    "top_k and top_p": (0.7, 0.8, _TOP_K),
}


def run(bench: Bench) -> None:
    device_config = DeviceConfig(bench.device, bench.dtype)
    torch.manual_seed(0)
    logits = device_config.put(3 * torch.randn(bench.pick(256, 3), qwen3_8b(bench).vocab_size))
    few = logits[:16]
    for seed, (name, setting) in enumerate(_SETTINGS.items()):
        draws = [SamplingMetadata(range(len(few)), *setting, seed)]
        is_same = sample(few, draws, device_config) == sampling.sample(few.cpu(), draws)
        bench.require(f"{name} draws the CPU's tokens", is_same)

    for rows in logits[:1], logits:
        top_k, top_p = (
            SamplingTensors.of([SamplingMetadata(range(len(rows)), *setting, 0)], device_config)
            for setting in (_SETTINGS["top_k"], _SETTINGS["top_p"])
        )
        ways = {
            "top_k by bisection (in use)": partial(filters.lowest_kept, rows, top_k),
            "top_k by torch.topk": partial(rows.topk, _TOP_K),
            "top_p by bisection (in use)": partial(filters.lowest_kept, rows, top_p),
            "top_p by sorting": partial(sampling.lowest_kept, rows, top_p),
        }
        for name, work in ways.items():
            bench.time_kernels(f"{name}, {len(rows)} x {rows.shape[1]} logits", work)


PROCESSES = [run]
