"""RMSNorm."""

from collections.abc import Callable

from torch import Tensor

from eyrie.models.loading.weights import Weights

Norm = Callable[[Tensor], Tensor]


def identity(hidden: Tensor) -> Tensor:
    """Takes the place of a norm or a projection that a model lacks."""
    return hidden


class RMSNorm:
    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        self.scale, self.eps = weights.vector(f"{name}.weight", size), eps
        self._backend = weights.backend

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._backend.rms_norm(hidden, self.scale, self.eps)

    def add_and_norm(self, residual: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the two tensors, and its norm."""
        return self._backend.add_and_norm(residual, hidden, self.scale, self.eps)

    def norm_and_add(
        self, residual: Tensor, hidden: Tensor, factor: Tensor | None = None
    ) -> Tensor:
        """The residual plus the norm of `hidden`, times the factor."""
        return self._backend.norm_and_add(residual, hidden, self.scale, self.eps, factor)


def scale_of(norm: Norm) -> Tensor | None:
    return norm.scale if isinstance(norm, RMSNorm) else None
