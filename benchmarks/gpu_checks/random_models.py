"""Models of published shapes, with random weights that are made on the device as they are read."""

import math
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Qwen3Config,
    Qwen3MoeConfig,
)

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.target import Target
from gpu_checks.bench import Bench

_HEADS = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
_QWEN3_8B = _HEADS | {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
}
_QWEN3_30B_A3B = _HEADS | {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_TOY = {
    "vocab_size": 304,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_TOY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARPNESS = 2  # attention that is spread evenly over a long context would hide a wrong key
_NUM_GPUS = 8  # enough for any layout. The sections place their own processes.


def qwen3_8b(bench: Bench, num_layers: int = 36, toy_layers: int = 1) -> Qwen3Config:
    count = bench.pick(num_layers, toy_layers)
    return Qwen3Config(**bench.pick(_QWEN3_8B, _TOY), num_hidden_layers=count)


def qwen3_30b_a3b(bench: Bench, num_layers: int) -> Qwen3MoeConfig:
    sizes = bench.pick(_QWEN3_30B_A3B, _TOY | _TOY_EXPERTS)
    return Qwen3MoeConfig(**sizes, num_hidden_layers=bench.pick(num_layers, 1))


class RandomTensors(Mapping[str, Tensor]):
    """A tensor's name is its seed, so every process sees the same weights."""

    def __init__(self, bench: Bench, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes, self._device, self._dtype = shapes, bench.device, bench.dtype

    def __getitem__(self, name: str) -> Tensor:
        shape = self._shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self._device, dtype=self._dtype)
        if len(shape) > 1:
            is_convolution = len(shape) > 3
            return noise.mul_((math.prod(shape[1:]) if is_convolution else shape[-1]) ** -0.5)
        if name.endswith("bias"):
            return 0.1 * noise
        return (1 + 0.1 * noise) * (_SHARPNESS if "q_norm" in name else 1)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


@dataclass(frozen=True, kw_only=True)
class _RandomTarget(Target):
    random_tensors: RandomTensors

    def tensors(self) -> Any:
        return self.random_tensors


def make_plan(bench: Bench, config: Any, **flags: Any) -> PipelinePlan:
    """The plan that `eyrie serve` would make for GPUs with these flags, with one KV page."""
    config.save_pretrained(folder := tempfile.mkdtemp(dir=bench.folder))
    usual = {
        "dtype": bench.pick("auto", "float32"),
        "pipeline_parallel_size": 1,
        "max_num_batched_tokens": bench.sizes.chunk,
        "max_num_seqs": bench.sizes.num_streams,
    }
    plan = PipelinePlan.validate(Settings(model=folder, **usual | flags), _NUM_GPUS)
    kind = AutoModelForImageTextToText if plan.target.vision else AutoModelForCausalLM
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in kind.from_config(config).state_dict().items()}
    target = _RandomTarget(**vars(plan.target), random_tensors=RandomTensors(bench, shapes))
    return replace(
        with_device(plan, device=bench.device),
        target=target,
        drafter=plan.drafter and replace(plan.drafter, target=target),
        scheduler_config=replace(plan.scheduler_config, page_size=bench.sizes.page),
    )


def with_device(plan: PipelinePlan, **changes: Any) -> PipelinePlan:
    return replace(plan, device_config=replace(plan.device_config, **changes))


def in_plain_torch(plan: PipelinePlan) -> PipelinePlan:
    return with_device(plan, backend="reference", cuda_graphs=False)


def load_in_transformers(plan: PipelinePlan, config: Any, dtype: torch.dtype) -> Any:
    with plan.device_config.device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, experts_implementation="eager"
        )
    tensors = plan.target.tensors()
    for name, parameter in model.state_dict().items():
        parameter.copy_(tensors[name])
    return model.eval()
