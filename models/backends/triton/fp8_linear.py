"""The matmul of `--quantization fp8`: it rounds its inputs too, for a GPU's FP8 tensor cores."""

import torch
from torch import Tensor

from eyrie.models.device import DeviceConfig
from eyrie.models.quantization.matrix import Encoding, QuantizedMatrix
from eyrie.models.quantization.rounding import round_to_fp8

_MIN_CAPABILITY = (8, 9)


class Fp8Linear:
    """Each token has its own scale, so that its result does not depend on the batch."""

    def __init__(self, weight: QuantizedMatrix, bias: Tensor | None) -> None:
        self._weight, self._bias = weight.codes.view(torch.float8_e4m3fn).T, bias
        self._scales = weight.scales.float().T
        self._one = self._scales.new_ones(())

    @staticmethod
    def can_run(weight: QuantizedMatrix, device_config: DeviceConfig) -> bool:
        if device_config.is_cuda and torch.cuda.get_device_capability() < _MIN_CAPABILITY:
            return False
        has_row_scales = weight.encoding is Encoding.FP8 and weight.scales.shape[1] == 1
        return has_row_scales and all(size % 16 == 0 for size in weight.shape)

    def __call__(self, hidden: Tensor) -> Tensor:
        codes, scales = round_to_fp8(hidden.flatten(0, -2).contiguous())
        # The scales are applied afterwards, since only some GPUs take one for each row.
        sums = torch._scaled_mm(codes, self._weight, self._one, self._one, out_dtype=torch.float32)
        outputs = sums.mul_(scales).mul_(self._scales)
        if self._bias is not None:
            outputs += self._bias
        return outputs.to(hidden.dtype).view(*hidden.shape[:-1], -1)
