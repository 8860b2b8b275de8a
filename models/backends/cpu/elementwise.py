"""Kernels that treat each token on its own: norms and activations."""

from collections.abc import Callable

from torch import Tensor

from eyrie.models.backends.cpu.abi import address, library


def rms_norm(hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
    hidden, out, (*_, width) = hidden.contiguous(), hidden.new_empty(hidden.shape), hidden.shape
    given = address(hidden, *hidden.shape), address(scale, width)
    library().rms_norm(*given, eps, hidden.numel() // width, width, out.data_ptr())
    return out


def norm_and_add(
    residual: Tensor, hidden: Tensor, scale: Tensor, eps: float, factor: Tensor | None
) -> Tensor:
    residual, hidden, (count, width) = residual.contiguous(), hidden.contiguous(), hidden.shape
    given = address(residual, count, width), address(hidden, count, width), address(scale, width)
    out, factor_at = hidden.new_empty(count, width), None if factor is None else address(factor, 1)
    library().norm_and_add(*given, eps, factor_at, count, width, out.data_ptr())
    return out


def layer_norm(hidden: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    hidden, out, (*_, width) = hidden.contiguous(), hidden.new_empty(hidden.shape), hidden.shape
    given = address(hidden, *hidden.shape), address(scale, width), address(shift, width)
    library().layer_norm(*given, eps, hidden.numel() // width, width, out.data_ptr())
    return out


def silu_and_mul(gate_up: Tensor) -> Tensor:
    return _gate(library().silu_and_mul, gate_up)


def gelu_and_mul(gate_up: Tensor) -> Tensor:
    return _gate(library().gelu_and_mul, gate_up)


def gelu(hidden: Tensor) -> Tensor:
    """GELU in its tanh form."""
    hidden, out, (*_, width) = hidden.contiguous(), hidden.new_empty(hidden.shape), hidden.shape
    library().gelu(address(hidden, *hidden.shape), hidden.numel() // width, width, out.data_ptr())
    return out


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    count, width = logits.shape
    library().soft_cap(address(logits, count, width), count, width, cap)
    return logits


def _gate(kernel: Callable[..., None], gate_up: Tensor) -> Tensor:
    gate_up, leading, width = gate_up.contiguous(), gate_up.shape[:-1], gate_up.shape[-1] // 2
    out = gate_up.new_empty(*leading, width)
    kernel(address(gate_up, *leading, 2 * width), leading.numel(), width, out.data_ptr())
    return out
