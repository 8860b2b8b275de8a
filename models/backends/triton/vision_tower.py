"""A transformers vision tower's attention on a GPU: one call for each layer, and no cuDNN."""

from collections.abc import Callable
from typing import Any

import torch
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
