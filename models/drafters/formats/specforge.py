"""SpecForge's variant of the flat Eagle-3 format, in which `norm_output` has two meanings.

In its trainers from before 15 September 2026, it switches the norm before the head, and the next
step is always fed the state before that norm. In later ones it means what it does elsewhere: the
next step is fed the normed state. A checkpoint does not name its trainer. But SpecForge pins
transformers, whose version is in the config, and it moved on from 5.8 shortly before.
"""

import re
from collections.abc import Collection
from typing import Any

_LAST_PIN_OF_THE_EARLY_TRAINERS = (5, 8)


def with_usual_meanings(raw: dict[str, Any], stored_names: Collection[str]) -> dict[str, Any]:
    """Rewrite an early trainer's config.

    A norm that it disabled has weights of one, so is harmless.
    """
    # TorchSpec writes the same architecture, but calls the layer `layers.0`.
    is_specforge = raw.get("architectures") == ["LlamaForCausalLMEagle3"] and any(
        name.startswith("midlayer.") for name in stored_names
    )
    version = tuple(map(int, re.findall(r"\d+", str(raw.get("transformers_version")))[:2]))
    is_early = is_specforge and version <= _LAST_PIN_OF_THE_EARLY_TRAINERS
    return raw | {"norm_output": False} if is_early else raw
