"""Kernels that treat each token on its own: norms and activations."""

from torch import Tensor

from eyrie.models.backends.cpu.abi import address, library


def rms_norm(hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
    hidden, out, (*_, width) = hidden.contiguous(), hidden.new_empty(hidden.shape), hidden.shape
    given = address(hidden, *hidden.shape), address(scale, width)
    library().rms_norm(*given, eps, hidden.numel() // width, width, out.data_ptr())
    return out


def layer_norm(hidden: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    hidden, out, (*_, width) = hidden.contiguous(), hidden.new_empty(hidden.shape), hidden.shape
    given = address(hidden, *hidden.shape), address(scale, width), address(shift, width)
    library().layer_norm(*given, eps, hidden.numel() // width, width, out.data_ptr())
    return out


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate_up, leading, width = gate_up.contiguous(), gate_up.shape[:-1], gate_up.shape[-1] // 2
    out = gate_up.new_empty(*leading, width)
    library().silu_and_mul(
        address(gate_up, *leading, 2 * width), leading.numel(), width, out.data_ptr()
    )
    return out


def gelu(hidden: Tensor) -> Tensor:
    """GELU in its tanh form."""
    hidden, out, (*_, width) = hidden.contiguous(), hidden.new_empty(hidden.shape), hidden.shape
    library().gelu(address(hidden, *hidden.shape), hidden.numel() // width, width, out.data_ptr())
    return out
