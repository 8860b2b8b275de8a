"""Reads the scales that a checkpoint was calibrated with for an FP8 KV cache."""

import math
from typing import NamedTuple

from eyrie.models.errors import CheckpointError
from eyrie.models.quantization.formats import Tensors


class KVScales(NamedTuple):
    """A stored element times its scale is the key's or the value's element."""

    key: float = 1.0
    value: float = 1.0


# Under a layer's attention module.
_NAMES = (
    "{0}_scale",  # compressed-tensors
    "{0}_proj.{0}_scale",  # ModelOpt
    "{0}_fake_quantizer.input_scale",  # Mistral, once its tensors are renamed
    "kv_fake_quantizer.input_scale",
    "kv_scale",
)


def read_kv_scales(attention: Tensors) -> KVScales:
    return KVScales(_read_scale(attention, "k"), _read_scale(attention, "v"))


def _read_scale(attention: Tensors, letter: str) -> float:
    """Of a scale for each head, the largest: it fits them all, and costs a float no precision."""
    names = (each.format(letter) for each in _NAMES)
    if (name := next((name for name in names if name in attention), None)) is None:
        return 1.0
    if not 0 < (scale := float(attention[name].float().max())) < math.inf:
        raise CheckpointError(
            f"{attention.prefix}{name} is {scale}, but a scale must be positive and finite; "
            "leave out --kv-cache-dtype"
        )
    return scale
