"""The Muon optimiser (Jordan et al., 2024): momentum, with each matrix's update orthogonalised.

torch has one, but it iterates in bfloat16, which most CPUs multiply several times more slowly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from eyrie.models.device import has_fast_bfloat16

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # an odd quintic that lifts singular values to about 1


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                average = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
                average.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = _orthogonalise(matrix.grad.lerp(average, _MOMENTUM))
                # Scaled to the size of AdamW's updates, so that one learning rate serves both.
                size = 0.2 * max(matrix.shape) ** 0.5
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * size)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    if has_fast_bfloat16(matrix.device):
        return _iterate(matrix.bfloat16()).float()
    return _iterate_on_gram(matrix)


def _iterate(matrix: Tensor) -> Tensor:
    """Each step corrects the rounding of the last, so bfloat16 is precise enough."""
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


def _iterate_on_gram(matrix: Tensor) -> Tensor:
    """`_iterate` with fewer operations.

    Rounding grows twelvefold at each step, so it needs float32.
    """
    a, b, c = _NEWTON_SCHULZ
    gram, identity = matrix @ matrix.T, torch.eye(len(matrix), device=matrix.device)
    total = factor = a * identity + b * gram + c * gram @ gram
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = a * identity + b * gram + c * gram @ gram
        total = factor @ total
    return total @ matrix
