"""Finds the module of the served model that each of an adapter's tensors belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from eyrie.models.errors import CheckpointError
from eyrie.models.lora.config import MERGE_ADVICE
from eyrie.models.spec import TensorNames

A, B, MAGNITUDES = "lora_A", "lora_B", "lora_magnitude_vector"
BASE_COPY = "base_layer"  # PEFT saves the frozen weights of an adapted LM head too

_TENSOR = re.compile(rf"(.+)\.({A}|{B}|{MAGNITUDES}|{BASE_COPY})(\.default)?(\.weight)?")
# Those of PEFT itself, and those that torch.compile, DDP, FSDP and checkpointing may leave.
_WRAPPERS = re.compile(
    r"^(base_model\.model\.|module\.|_orig_mod\.)+|_(orig_mod|(checkpoint|fsdp)_wrapped_module)\."
)
# Releases of transformers, and a family's text and vision classes, differ in these prefixes.
_PREFIXES = re.compile(r"^((model|language_model|text_model)\.)*")
_KINDS = {
    "lora_embedding": "LoRA on embeddings",
    "trainable_tokens": "trainable_token_indices",
    ".bias": "a trained bias",
    # PEFT saves them whole once `resize_token_embeddings` has been called, even if they are frozen.
    "embed_tokens.weight": "a resized vocabulary, or embeddings in modules_to_save,",
}


def group_by_module(tensor_names: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each module, under the name that it had in training, the name of each of its parts."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(tensor_names, key=lambda name: ("lora_" not in name, "embed" not in name)):
        if not (match := _TENSOR.fullmatch(_WRAPPERS.sub("", name))):
            kinds = (kind for mark, kind in _KINDS.items() if mark in name)
            kind = next(kinds, "a fully trained module, as from modules_to_save,")
            raise CheckpointError(f"it has {name}, but {kind} is not supported; {MERGE_ADVICE}")
        if (other := modules[match[1]].setdefault(match[2], name)) != name:
            raise CheckpointError(f"it has both {other} and {name}")
    return modules


def served_name(module: str, names: TensorNames, encoder_modules: Sequence[str]) -> str:
    bare = _PREFIXES.sub("", module)
    for known in (names.head, *encoder_modules):
        if f"{bare}.".startswith(f"{(own := _PREFIXES.sub('', known))}."):
            return known + bare.removeprefix(own)
    return f"{names.body}.{bare}"
