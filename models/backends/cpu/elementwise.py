"""What is done to each row alone."""

from torch import Tensor

from eyrie.models.backends.cpu.abi import address, library


def rms_norm(rows: Tensor, scale: Tensor, eps: float) -> Tensor:
    rows, out, (*_, width) = rows.contiguous(), rows.new_empty(rows.shape), rows.shape
    given = address(rows, *rows.shape), address(scale, width)
    library().rms_norm(*given, eps, rows.numel() // width, width, out.data_ptr())
    return out


def layer_norm(rows: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    rows, out, (*_, width) = rows.contiguous(), rows.new_empty(rows.shape), rows.shape
    given = address(rows, *rows.shape), address(scale, width), address(shift, width)
    library().layer_norm(*given, eps, rows.numel() // width, width, out.data_ptr())
    return out


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate_up, leading, width = gate_up.contiguous(), gate_up.shape[:-1], gate_up.shape[-1] // 2
    out = gate_up.new_empty(*leading, width)
    library().silu_and_mul(
        address(gate_up, *leading, 2 * width), leading.numel(), width, out.data_ptr()
    )
    return out


def gelu(rows: Tensor) -> Tensor:
    """In its tanh form."""
    rows, out, (*_, width) = rows.contiguous(), rows.new_empty(rows.shape), rows.shape
    library().gelu(address(rows, *rows.shape), rows.numel() // width, width, out.data_ptr())
    return out
