"""Finds the model that an adapter was trained on, from the name that its config has."""

import os
import re
from contextlib import suppress
from pathlib import Path

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.lora.config import LoraConfig

_IN_HUB_CACHE = re.compile(r"models--([^/\\]+?)--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})")
# QLoRA trains on a copy in bitsandbytes' format, which is published beside the 16-bit one.
_BITSANDBYTES_ENDING = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)
_UNSLOTH_MARK = "unsloth"  # which its earlier releases wrote in the place of a revision


def find_base(config: LoraConfig, adapter_folder: Path) -> Checkpoint:
    if not (name := config.base_model_name_or_path):
        raise CheckpointError("it names no base model")
    # By its hub name, the model is found on every node, and so is its bundled drafter.
    if cached := _IN_HUB_CACHE.search(name):
        with suppress(CheckpointError):
            return _find_unquantised(f"{cached[1]}/{cached[2]}", cached[3])
    # A relative path starts in the trainer's working folder, which is usually above its output.
    for parent in adapter_folder.parents:
        if os.path.isfile(parent / name / "config.json"):  # noqa: PTH113 - `Path` raises in /root
            return Checkpoint.find(str(parent / name))
    return _find_unquantised(name, None if config.revision == _UNSLOTH_MARK else config.revision)


def _find_unquantised(name: str, revision: str | None) -> Checkpoint:
    unquantised = _BITSANDBYTES_ENDING.sub("", name)
    return Checkpoint.find(unquantised, revision if unquantised == name else None)
