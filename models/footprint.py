"""Finds what a worker will download and hold in memory, by building its model with no data."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch import Tensor

from eyrie.models.backends.interface import Activation, Backend, ExpertMatrices, Experts, Linear
from eyrie.models.backends.lora import LoraUpdates
from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.backends.select import META
from eyrie.models.device import DeviceConfig
from eyrie.models.layers.norm import identity
from eyrie.models.loading.hub import HubFile
from eyrie.models.loading.tensor_files import dry_run
from eyrie.models.quantization.matrix import Matrix
from eyrie.models.quantization.rounding import quantized_bytes


@dataclass(frozen=True)
class Footprint:
    files: frozenset[HubFile]
    # A lower bound, so that a model which fits is never refused. It leaves out norms and biases.
    weight_bytes: int
    num_weights: int  # an upper bound: an integer tensor may hold two weights in each byte


def measure_footprint(
    load: Callable[[Backend], object],
    device_config: DeviceConfig,
    embedding_tables: Collection[str],
) -> Footprint:
    """`load` is the code that a worker runs, so the result follows whatever that code reads."""
    backend = _MeasuringBackend(device_config)
    with dry_run() as reads:
        load(backend)
    weight_bytes = backend.weight_bytes
    # A table keeps its stored type. On a CPU it stays in its file, and takes no memory.
    if device_config.is_cuda:
        weight_bytes += sum(t.nbytes for n, t in reads.tensors.items() if n in embedding_tables)
    num_weights = sum(
        tensor.numel() if tensor.is_floating_point() else 2 * tensor.nbytes
        for tensor in reads.tensors.values()
    )
    return Footprint(frozenset(reads.hub_files), weight_bytes, num_weights)


class _MeasuringBackend(ReferenceBackend):
    """Runs on the meta device, and adds up what its matrices would take on another device."""

    def __init__(self, measured: DeviceConfig) -> None:
        super().__init__(META.device_config)
        self._measured = measured
        self.weight_bytes = 0

    def make_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        self.weight_bytes += self._num_bytes(weight)
        return identity

    def adapt_linear(self, linear: Linear, bias: Tensor | None, updates: LoraUpdates) -> Linear:
        for own in updates.values():
            self.weight_bytes += sum(self._float_bytes(t) for u in own for t in (u.a, u.b))
        return linear

    def make_experts(
        self, matrices: Iterable[ExpertMatrices], num_experts: int, activation: Activation
    ) -> Experts:
        """On the meta device, `matrices` may have only some of the experts."""
        self.weight_bytes += num_experts * min(sum(map(self._num_bytes, pair)) for pair in matrices)
        return super().make_experts((), 0, activation)

    def _num_bytes(self, matrix: Matrix) -> int:
        if not isinstance(matrix, Tensor):  # a backend may drop the zero points
            return sum(t.nbytes for name, t in matrix.tensors.items() if name != "zero_points")
        if quantization := self._measured.quantization:  # a router is not quantised
            return min(self._float_bytes(matrix), quantized_bytes(matrix, quantization))
        return self._float_bytes(matrix)

    def _float_bytes(self, matrix: Tensor) -> int:
        measured = self._measured
        dtype = matrix.dtype if measured.backend == "cpu" else measured.dtype
        return matrix.numel() * min(dtype.itemsize, measured.dtype.itemsize)
