"""Loads the experts of a mixture-of-experts layer. Each family has its own router."""

from eyrie.models.backends.interface import Experts
from eyrie.models.loading.linear_method import LinearWeight
from eyrie.models.loading.weights import Weights


def load_experts(
    weights: Weights, count: int, hidden_size: int, size: int, is_transposed: bool = False
) -> Experts:
    """Checkpoints store experts one by one, or as stacks: [experts, out, in] or its transpose."""
    method, read = weights.linear_method, weights.stored

    def load_expert(number: int) -> tuple[LinearWeight, LinearWeight]:
        halves = [
            method.load(read, f"{number}.{x}_proj", hidden_size, size) for x in ("gate", "up")
        ]
        return method.fuse(halves), method.load(read, f"{number}.down_proj", size, hidden_size)

    if "gate_up_proj" not in weights:
        return method.build_experts(map(load_expert, range(count)), count, weights.backend)
    gate_up = method.load_stack(read, "gate_up_proj", (count, 2 * size, hidden_size), is_transposed)
    down = method.load_stack(read, "down_proj", (count, hidden_size, size), is_transposed)
    return method.build_experts(zip(gate_up, down, strict=True), count, weights.backend)
