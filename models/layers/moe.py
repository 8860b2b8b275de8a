"""Loads the experts of a mixture-of-experts layer. Each family has its own router."""

from eyrie.models.backends.interface import ExpertMatrices, Experts
from eyrie.models.loading.linear_method import fuse
from eyrie.models.loading.weights import Weights


def load_experts(
    weights: Weights, count: int, hidden_size: int, size: int, is_transposed: bool = False
) -> Experts:
    """Checkpoints store experts one by one, or as stacks: [experts, out, in] or its transpose."""
    method = weights.linear_method

    def load_expert(number: int) -> ExpertMatrices:
        gate, up, down = (weights.under(f"{number}.{x}_proj") for x in ("gate", "up", "down"))
        gate_up = fuse([method.load(half, hidden_size, size) for half in (gate, up)])
        return gate_up.matrix, method.load(down, size, hidden_size).matrix

    if "gate_up_proj" not in weights:
        # Unpacking thousands of experts takes minutes, even in a check on the meta device.
        checks_only_ends = method.stored_as and weights.device_config.device.type == "meta"
        if checks_only_ends:
            weights.skip()
        numbers = (0, count - 1) if checks_only_ends else range(count)
        return method.build_experts(map(load_expert, numbers), count, weights.backend)
    shapes = {
        "gate_up_proj": (count, 2 * size, hidden_size),
        "down_proj": (count, hidden_size, size),
    }
    gate_up, down = (method.load_stack(weights, *each, is_transposed) for each in shapes.items())
    return method.build_experts(zip(gate_up, down, strict=True), count, weights.backend)
