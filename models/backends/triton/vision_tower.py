"""A transformers vision tower on a GPU: one attention call for each layer, and no cuDNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# With "flash" in the name, a tower hands over all its windows or frames at once, with their bounds.
# Otherwise Qwen's makes a call for each, and Pixtral's builds a mask of every pair of patches.
_ATTENTION = "eyrie_flash"
# torch may prefer cuDNN, which builds a plan for every new length, and so for most images.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def patch_attention(tower: nn.Module) -> None:
    for part in tower.modules():
        if getattr(getattr(part, "config", None), "_attn_implementation", None) == "sdpa":
            part.config._attn_implementation = _ATTENTION  # type: ignore[union-attr]


def patch_convolutions(tower: nn.Module) -> None:
    """A convolution whose patches do not overlap becomes a matmul.

    cuDNN builds a plan for each image size, and on some GPUs takes seconds for Qwen's 3D patches.
    """
    for part in tower.modules():
        if isinstance(part, nn.Conv2d | nn.Conv3d) and _takes_whole_patches(part):
            part.forward = partial(_embed_patches, part)  # type: ignore[method-assign]


def _takes_whole_patches(conv: nn.Conv2d | nn.Conv3d) -> bool:
    is_dense = conv.groups == 1 and set(conv.dilation) == {1}
    is_unpadded = conv.padding == "valid" or set(conv.padding) == {0}
    return is_dense and is_unpadded and conv.stride == conv.kernel_size


def _embed_patches(conv: nn.Conv2d | nn.Conv3d, pixels: Tensor) -> Tensor:
    """From [batch, channels, *sides] to [batch, outputs, *grid]."""
    pixels = pixels.movedim(1, -1)
    for axis, side in enumerate(conv.kernel_size, 1):
        pixels = pixels.unfold(axis, side, side)
    patches = pixels.flatten(1 + len(conv.kernel_size))  # [batch, *grid, channels * kernel]
    return F.linear(patches, conv.weight.flatten(1), conv.bias).movedim(-1, 1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int = 0,
    **options: Any,
) -> tuple[Tensor, None]:
    """Each input is [batch, heads, patches, dim]. Returns [batch, patches, heads, dim]."""

    def attend(*inputs: Any) -> tuple[Tensor, None]:
        return sdpa_attention_forward(module, *inputs, **options)

    with sdpa_kernel(_KERNELS):
        if cu_seq_lens_q is None:
            return attend(query, key, value, attention_mask)
        packed = [part[0].transpose(0, 1) for part in (query, key, value)]
        return _attend_packed(attend, packed, cu_seq_lens_q, int(max_length_q))[None], None


def _attend_packed(
    attend: Callable[..., tuple[Tensor, None]], packed: list[Tensor], bounds: Tensor, longest: int
) -> Tensor:
    """Sequences that lie end to end in [patches, heads, dim] become a batch, padded if need be."""
    starts, stops, num_patches = bounds[:-1], bounds[1:], len(packed[0])
    if len(starts) * longest == num_patches:
        batch = (part.unflatten(0, (-1, longest)).transpose(1, 2) for part in packed)
        return attend(*batch, None)[0].flatten(0, 1)
    patches = torch.arange(num_patches, device=bounds.device)
    members = starts[:, None] + patches[:longest]
    is_member, members = members < stops[:, None], members.clamp(max=num_patches - 1)
    batch = (part[members].transpose(1, 2) for part in packed)
    owners = torch.bucketize(patches, stops, right=True)
    return attend(*batch, is_member[:, None, None])[0][owners, patches - starts[owners]]


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
