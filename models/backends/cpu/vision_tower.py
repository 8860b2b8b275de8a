"""Runs a transformers vision tower on the C kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from eyrie.models.attention import Span
from eyrie.models.backends.cpu.abi import Cache, RelativeBias, address, library
from eyrie.models.backends.cpu.attention import make_batch
from eyrie.models.backends.cpu.elementwise import gelu, layer_norm
from eyrie.models.backends.cpu.linear import WEIGHT_DTYPES
from eyrie.models.backends.interface import Kernel
from eyrie.models.kv_cache import make_pool

_ATTENTION = "eyrie"
_PAGE = 16


def patch_modules(tower: nn.Module) -> None:
    for name, part in list(tower.named_modules()):
        if type(part) is nn.LayerNorm and part.bias is not None and part.bias.ndim == 1:
            part.forward = partial(_layer_norm, part)  # type: ignore[method-assign]
        elif type(part) is nn.Conv2d:
            part.register_forward_hook(_to_channels_last)
        elif isinstance(part, GELUTanh):
            tower.set_submodule(name, Kernel(gelu))
        elif getattr(getattr(part, "config", None), "_attn_implementation", None) == "sdpa":
            part.config._attn_implementation = _ATTENTION


def _layer_norm(norm: nn.LayerNorm, hidden: Tensor) -> Tensor:
    return layer_norm(hidden, norm.weight, norm.bias, norm.eps)


def _to_channels_last(_: nn.Module, __: object, patches: Tensor) -> Tensor:
    """The hidden states inherit this order in memory, and then no norm has to transpose them."""
    return patches.contiguous(memory_format=torch.channels_last)


def attend_unmasked(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Each input is [images, heads, tokens, dim]. Returns [images, tokens, heads, dim]."""
    count, num_heads, length, head_dim = queries.shape
    each = -(-length // _PAGE)  # pages for an image
    pool = make_pool((count, each, num_heads, 2, _PAGE, head_dim), torch.float32, keys.device)
    shape = WEIGHT_DTYPES.index(pool.dtype), pool.stride(1), _PAGE, num_heads, num_heads, head_dim
    cache = Cache(pool.data_ptr(), *shape, is_bidirectional=True, scale=scale)
    pages = (range(n * each, (n + 1) * each) for n in range(count))
    spans = [Span(0, length, own, bidirectional=[(0, length)]) for own in pages]
    batch = make_batch(spans, 1, count * each, _PAGE)
    inputs = [part.transpose(1, 2).contiguous() for part in (queries, keys, values)]
    out = torch.empty_like(inputs[0])
    given = (address(part, count, length, num_heads, head_dim) for part in inputs)
    library().store_and_attend(cache, batch, RelativeBias(), *given, out.data_ptr())
    return out


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    if is_causal or attention_mask is not None or not query.shape == key.shape == value.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return attend_unmasked(query, key, value, options.get("scaling") or key.shape[-1] ** -0.5), None


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
