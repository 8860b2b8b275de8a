"""A short causal convolution over tokens, with one kernel for each channel.

Its inputs are stored by position, in the KV cache's pages. So a rejected draft needs no undoing,
and a chunk, a prefix hit or a preempted request finds the inputs before it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from eyrie.models.attention import ForwardContext
from eyrie.models.loading.weights import Weights
from eyrie.models.sharding import Size


class ResidualConvolution:
    """x + conv(x), summed in float32."""

    def __init__(
        self,
        weights: Weights,
        channels_by_module: Mapping[str, Size],
        kernel_size: int,
        layer: int,
        first_channel: int,
    ) -> None:
        """The modules are fused. Their inputs are stored from the layer's `first_channel` on."""
        modules = channels_by_module.items()
        kernels = torch.cat([weights.float32(f"{n}.weight", c, 1, kernel_size) for n, c in modules])
        self._taps = kernels[:, 0].T.flip(0).contiguous()  # [tokens back, channels]
        self._layer, self._channels = layer, slice(first_channel, first_channel + len(kernels))

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        metadata = context.metadata[self._layer]
        stored, slots = metadata.kv.conv_inputs[self._layer][:, self._channels], metadata.conv_slots
        stored.index_put_((slots[:, 0],), hidden)
        total = hidden.float().addcmul(hidden, self._taps[0])
        for back in range(1, len(self._taps)):
            total.addcmul_(stored.index_select(0, slots[:, back]), self._taps[back])
        return total.to(hidden.dtype)
