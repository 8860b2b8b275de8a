"""Qwen3-8B with `--quantization`, and its largest matmul in each encoding."""

from functools import partial

import torch

from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.quantization.matrix import Encoding, QuantizedMatrix
from gpu_checks.bench import Bench
from gpu_checks.comparison import NUM_LAYERS, Comparison, allowance, relative_errors
from gpu_checks.random_models import make_plan, qwen3_8b
from gpu_checks.workloads import Stepper, short_workloads

_GROUP_SIZES = {Encoding.INT8: 32, Encoding.FP8: 128, Encoding.INT4: 128, Encoding.FP4: 16}


def run(bench: Bench) -> None:
    workloads = short_workloads(bench.sizes)
    for kind in "int8", "fp8":
        with bench.attempt(kind):
            config = qwen3_8b(bench, NUM_LAYERS)
            plan = make_plan(bench, config, quantization=kind)
            Comparison(bench, plan, config, workloads).check(kind, Stepper(bench, plan))
            plan = make_plan(bench, qwen3_8b(bench), quantization=kind)
            Stepper(bench, plan).time(workloads, f"{kind}, ")
        bench.free_memory()
    for encoding in Encoding:
        with bench.attempt(f"{encoding.name} matmul"):
            _check_matmul(bench, _random_matrix(bench, encoding))


def _check_matmul(bench: Bench, matrix: QuantizedMatrix) -> None:
    backend, exact = (
        select_backend(DeviceConfig(bench.device, bench.dtype, "triton")),
        matrix.dequantize(),
    )
    quantized, dense = (backend.make_linear(weight, None) for weight in (matrix, exact))
    for count in bench.pick([1, 64, 2048], [3]):
        name = f"{matrix.encoding.name} matmul of {count} x {matrix.in_features}"
        rows = torch.randn(count, matrix.in_features, device=bench.device, dtype=bench.dtype)
        expected = rows.float() @ exact.T
        error, plain = (relative_errors(way(rows), expected).max() for way in (quantized, dense))
        bench.require(name, float(error) <= allowance(plain), f"error {error:.1e}")
        bench.time_kernels(name, partial(quantized, rows))
        bench.time_kernels("the same with unquantised weights", partial(dense, rows))


def _random_matrix(bench: Bench, encoding: Encoding) -> QuantizedMatrix:
    """Of the shape of the MLP's gate and up projections."""
    config, group_size = qwen3_8b(bench), _GROUP_SIZES[encoding]
    outputs, inputs = 2 * config.intermediate_size, config.hidden_size
    with bench.device:
        codes = torch.randint(256, (outputs, inputs * encoding.bits // 8), dtype=torch.uint8)
        scales = (0.5 + torch.rand(outputs, -(-inputs // group_size))).to(bench.dtype)
        output_scales = 0.5 + torch.rand(outputs) if encoding is Encoding.FP4 else None
    if encoding is Encoding.FP8:
        codes.masked_fill_(codes & 127 == 127, 0)  # these two are NaN
    return QuantizedMatrix(encoding, inputs, group_size, codes, scales, None, output_scales)


PROCESSES = [run]
