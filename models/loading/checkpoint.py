"""Finds a checkpoint by hub name or folder, reads its config files and lists its tensors."""

import json
import logging
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.downloads import check_disk, download
from eyrie.models.loading.headers import fetch_headers
from eyrie.models.loading.hub import HubFile, Snapshot
from eyrie.models.loading.mistral import params, tensor_names
from eyrie.models.loading.tensor_files import Listing, Renames, TensorFiles, list_file, list_header
from eyrie.models.quantization.config import MODELOPT_FILE, QuantizationConfig, read_quantization

logger = logging.getLogger(__name__)

# The options for loading a tokenizer or a processor.
LOAD_OPTIONS: dict[str, Any] = {
    "trust_remote_code": False,
    # Where mistral-common is installed, transformers would prefer its tokenizer, which has neither
    # the chat template nor the backend that prompts need.
    "mistral_format": False,
    # Several of Mistral's tokenizer.json files split words in a way the models were not trained on.
    "fix_mistral_regex": True,
}
TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
_CONFIG_FILES = ("config.json", "adapter_config.json")
_MTP_FILE = "mtp.safetensors"  # a model's own drafter, which its index may leave out


@dataclass(frozen=True)
class Checkpoint:
    name: str
    source: Path | Snapshot
    # In order of preference. Each may be split into several files, with an index.
    weight_files: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")
    # An adapter with tokens of its own, whose tokenizer.json stands in for this checkpoint's.
    tokenizer_source: "Checkpoint | None" = None

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """Download all but the weights, so that an unsuitable model can be refused early."""
        folder = Path(os.path.expanduser(name))  # noqa: PTH111 - `Path` raises for an unknown user
        if folder.is_dir() and revision:
            raise CheckpointError(
                f"{name} is a folder, which has no revision {revision!r}; "
                "leave the revision out, or give the model's hub name"
            )
        if folder.is_dir():
            return cls(name, folder.resolve())._with_format()
        if folder.exists():
            raise CheckpointError(f"{name} is a file; name the folder that holds it")
        return cls(name, Snapshot.find(name, revision))._with_format()

    @property
    def is_in_mistral_format(self) -> bool:
        return self.weight_files == (tensor_names.WEIGHTS_FILE,)

    def _with_format(self) -> Self:
        """Of a repository with both formats, transformers' is read, which has smaller files."""
        if not self.has(params.PARAMS_FILE):
            return self
        native = replace(self, weight_files=(tensor_names.WEIGHTS_FILE,))
        is_native = not self.has("config.json") or (native._has_weights and not self._has_weights)
        return native if is_native else self

    @property
    def _has_weights(self) -> bool:
        """An index alone does not count: people fetch every JSON file with one format's files."""
        try:
            return any(map(self.has, self._list_weight_files()))
        except CheckpointError:
            return False

    @property
    def folder(self) -> Path:
        """Its folder on this node. Of a hub model's weights, it may have only some."""
        return self.source.folder if isinstance(self.source, Snapshot) else self.source

    def has(self, filename: str) -> bool:
        """Whether the checkpoint has this file, downloaded or not."""
        is_on_hub = isinstance(self.source, Snapshot) and filename in self.source.file_sizes
        return is_on_hub or (self.folder / filename).exists()

    @property
    def has_adapter(self) -> bool:
        """Whether the folder has PEFT's files, as a LoRA does."""
        return self.has("adapter_config.json") or any(self.folder.glob("adapter_model.*"))

    @property
    def is_adapter(self) -> bool:
        """Whether it has those files, and no model beside them."""
        return self.has_adapter and not self._has_weights

    def read_json(self, filename: str = "config.json") -> dict[str, Any]:
        if self.tokenizer_source and filename == TOKENIZER_FILE:
            return self.tokenizer_source.read_json(filename)
        try:
            content = json.loads((self.folder / filename).read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            raise self._lacks(filename) from None
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{filename} of {self.name} is unreadable: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} of {self.name} is not a JSON object")
        return content

    def read_config(self) -> dict[str, Any]:
        """config.json, or what it would hold for a checkpoint in Mistral's format."""
        if not self.is_in_mistral_format:
            return self.read_json()
        raw = self.read_json(params.PARAMS_FILE)
        try:
            return params.to_config(raw)
        except CheckpointError as error:
            raise CheckpointError(f"cannot load {self.name}: {error}") from None

    def quantization(self, config: dict[str, Any]) -> QuantizationConfig | None:
        modelopt_file = self.read_json(MODELOPT_FILE) if self.has(MODELOPT_FILE) else None
        return read_quantization(config, modelopt_file)

    def tensors(self, renames: Renames = ()) -> TensorFiles:
        """All the tensors. On the hub, a file is downloaded when one of its own is first read."""
        if self.is_in_mistral_format:
            renames = (*tensor_names.RENAMES, *renames)
        files = self._list_weight_files()
        if isinstance(self.source, Snapshot):
            return TensorFiles(_list_snapshot(self.source, files), renames)
        return TensorFiles((_list_local(self.folder / f, files[f]) for f in files), renames)

    def _lacks(self, what: str) -> CheckpointError:
        if not self.folder.is_dir():
            return CheckpointError(f"this node has no folder {self.folder}; every node needs it")
        # A trainer that was stopped, or that only saves checkpoints, leaves such a folder.
        saved = (path for name in _CONFIG_FILES for path in self.folder.glob(f"*/{name}"))
        if what in _CONFIG_FILES and (newest := max(saved, key=os.path.getmtime, default=None)):
            inner = f"{self.name.rstrip('/')}/{newest.parent.name}"
            return CheckpointError(f"{self.name} has no {what}; did you mean {inner}?")
        return CheckpointError(f"{self.name} has no {what}")

    def _list_weight_files(self) -> dict[str, list[str]]:
        """Each file, and the tensors that an index places in it."""
        beside: dict[str, list[str]] = {_MTP_FILE: []} if self.has(_MTP_FILE) else {}
        for name in self.weight_files:
            if self.has(name):
                return beside | {name: []}
            if self.has(index := f"{name}.index.json"):
                return beside | self._read_index(index)
        raise self._lacks(f"weights in {' or '.join(self.weight_files)}")

    def _read_index(self, index: str) -> dict[str, list[str]]:
        weight_map, files = self.read_json(index).get("weight_map"), defaultdict(list)
        if not isinstance(weight_map, dict) or not weight_map:
            raise CheckpointError(f"{index} of {self.name} has no weight_map")
        for tensor, filename in weight_map.items():
            files[str(filename)].append(tensor)
        return dict(sorted(files.items()))


def _list_local(path: Path, indexed: list[str]) -> Listing:
    """A node's copy of a folder may leave out the files that its workers do not read."""
    if path.exists():
        return list_file(path)
    return dict.fromkeys(indexed, CheckpointError(f"{path} is missing"))


def _list_snapshot(snapshot: Snapshot, files: dict[str, list[str]]) -> list[Listing]:
    hub_files = [HubFile(snapshot, filename) for filename in files]
    if any(filename.endswith(".bin") for filename in files):  # a pickle has no header
        check_disk(hub_files)
        download(hub_files)
        return [list_file(hub_file.path, hub_files) for hub_file in hub_files]
    absent = [hub_file.filename for hub_file in hub_files if not hub_file.path.exists()]
    headers = fetch_headers(snapshot, absent) if absent else {}

    def list_one(hub_file: HubFile) -> Listing:
        if (header := headers.get(hub_file.filename)) is None:
            return list_file(hub_file.path, (hub_file,))
        if not isinstance(header, CheckpointError):
            return list_header(hub_file, header)
        if indexed := files[hub_file.filename]:
            return dict.fromkeys(indexed, header)
        if hub_file.filename != _MTP_FILE:
            raise header
        logger.warning("The model's own drafter is left out, since %s", header)
        return {}

    return list(map(list_one, hub_files))
