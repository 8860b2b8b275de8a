"""Sampling against the CPU's, and the bisection for its filters beside torch's ways."""

from functools import partial

import torch
from torch import Tensor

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

    for count in bench.pick([1, 4, len(logits)], [1]):
        for name in "top_k", "top_p", "top_k and top_p":
            draws = [SamplingMetadata(range(count), *_SETTINGS[name], 0)]
            rows, params = logits[:count], SamplingTensors.of(draws, device_config)
            rival = ("sorting", sampling.lowest_kept) if name == "top_p" else ("topk", _after_topk)
            for way, find in ("bisection (in use)", filters.lowest_kept), rival:
                with bench.attempt(label := f"{name} for {count} rows by {way}"):
                    bench.time_kernels(label, partial(find, rows, params))


def _after_topk(logits: Tensor, params: SamplingTensors) -> Tensor:
    """It leaves any ties with the last of them out of `top_p`'s sum."""
    return filters.lowest_kept(logits.topk(_TOP_K).values, params)


PROCESSES = [run]
