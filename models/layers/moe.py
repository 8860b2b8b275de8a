"""Loads the experts of a mixture-of-experts layer. Each family has its own router."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from eyrie.models.backends.interface import Activation, ExpertMatrices, Experts
from eyrie.models.loading.linear_method import fuse
from eyrie.models.loading.weights import Weights
from eyrie.models.quantization.matrix import Matrix
from eyrie.models.sharding import Size, Split


def load_experts(
    weights: Weights,
    count: int,
    hidden_size: int,
    size: int,
    is_transposed: bool = False,
    activation: Activation | None = None,
) -> Experts:
    """Checkpoints store experts one by one, or as stacks: [experts, out, in] or its transpose.

    A shard has a part of the width of every expert, so all shards do equal work for any routing.
    """
    method, own = weights.linear_method, weights.sharding.features(size)

    def load_expert(number: int) -> ExpertMatrices:
        gate, up, down = (weights.under(f"{number}.{x}_proj") for x in ("gate", "up", "down"))
        gate_up = fuse([method.load(half, hidden_size, own) for half in (gate, up)])
        return gate_up.matrix, method.load(down, own, hidden_size).matrix

    if "gate_up_proj" not in weights:
        # Unpacking thousands of experts takes minutes, even in a check on the meta device.
        checks_only_ends = method.stored_as and weights.device_config.device.type == "meta"
        if checks_only_ends:
            weights.skip()
        numbers = (0, count - 1) if checks_only_ends else range(count)
        return method.build_experts(map(load_expert, numbers), count, weights.backend, activation)
    gate_up = load_stack(weights, "gate_up_proj", (count, own + own, hidden_size), is_transposed)
    down = load_stack(weights, "down_proj", (count, hidden_size, own), is_transposed)
    return method.build_experts(zip(gate_up, down, strict=True), count, weights.backend, activation)


def load_stack(
    weights: Weights, name: str, shape: tuple[int, Size, Size], is_transposed: bool = False
) -> Iterator[Matrix]:
    """Each expert's matrix from one tensor. `shape` is [experts, out, in]."""
    if f"{name}_weight_scale_2" in weights and not is_transposed:
        matrices = _load_nvfp4_stack(weights, name, *shape)
    else:
        matrices = weights.linear_method.load_stack(weights, name, shape, is_transposed)
    # They all have one shape, so a check on the meta device needs only the first.
    return islice(matrices, 1 if weights.device_config.device.type == "meta" else None)


def _load_nvfp4_stack(
    weights: Weights, name: str, count: int, out_features: Size, in_features: Size
) -> Iterator[Matrix]:
    num_rows, num_inputs = Split.of(out_features).total, Split.of(in_features).total
    stacks = {
        "weight": weights.stored(name, count, num_rows, num_inputs // 2),
        "weight_scale": weights[f"{name}_weight_scale"],
        "weight_scale_2": weights.stored(f"{name}_weight_scale_2", count),
    }
    module = weights.under(name)
    for number in range(count):
        tensors = {module.prefix + part: stack[number] for part, stack in stacks.items()}
        expert = replace(module, tensors=tensors)
        yield weights.linear_method.load(expert, in_features, out_features).matrix
