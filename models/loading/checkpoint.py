"""Finds a checkpoint by hub name or folder, and reads its config files."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from eyrie.models.errors import CheckpointError, first_line
from eyrie.models.loading.mistral import params, tensor_names
from eyrie.models.loading.tensor_files import Renames, TensorFiles
from eyrie.models.quantization.config import MODELOPT_FILE, QuantizationConfig, read_quantization

# The options for loading a tokenizer or a processor.
LOAD_OPTIONS: dict[str, Any] = {
    "trust_remote_code": False,
    # Where mistral-common is installed, transformers would prefer its tokenizer, which has neither
    # the chat template nor the backend that prompts need.
    "mistral_format": False,
    # Several of Mistral's tokenizer.json files split words in a way the models were not trained on.
    "fix_mistral_regex": True,
}
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
ADAPTER_ADVICE = "merge it into its base model with PEFT's merge_and_unload(), and name the result"


class _Files(NamedTuple):
    """Patterns for the hub's client, in which `*` matches a slash too."""

    wanted: list[str]
    unwanted: str = "*/*"


_SMALL_FILES = _Files(
    ["*.json", "chat_template.jinja", NAMED_TEMPLATES, "merges.txt", "tokenizer.model"], "*/*.json"
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    is_from_hub: bool = False
    # The files in order of preference. Each may be split into shards, with an index.
    weight_files: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")

    @classmethod
    def find(cls, name: str) -> Self:
        """Download all but the weights, so that an unsuitable model can be refused early."""
        folder = Path(os.path.expanduser(name))  # noqa: PTH111 - `Path` raises for an unknown user
        if folder.is_dir():
            return cls(name, folder.resolve())._with_format()
        if folder.exists():
            raise CheckpointError(f"{name} is a file; name the folder that holds config.json")
        return cls(name, _download(name, _SMALL_FILES), is_from_hub=True)._with_format()

    @property
    def is_in_mistral_format(self) -> bool:
        return self.weight_files == (tensor_names.WEIGHTS_FILE,)

    def _with_format(self) -> Self:
        """Of a repository with both formats, transformers' is read, which has smaller shards."""

        def has_weights(name: str) -> bool:
            return self.has(name) or self.has(f"{name}.index.json")

        has_usual = any(map(has_weights, self.weight_files))
        has_only_mistrals = has_weights(tensor_names.WEIGHTS_FILE) and not has_usual
        if self.has(params.PARAMS_FILE) and (has_only_mistrals or not self.has("config.json")):
            return replace(self, weight_files=(tensor_names.WEIGHTS_FILE,))
        return self

    def fetch_weights(self) -> None:
        for name in self.weight_files if self.is_from_hub else ():
            # A snapshot's folder is named for its commit, so all downloads get one revision.
            _download(self.name, _Files([name.replace(".", "*.")]), self.folder.name)
            if self._list_shards(name):
                return

    def fetch_here(self) -> Self:
        """Download the same revision, with its weights, on another machine."""
        if not self.is_from_hub:
            if not self.folder.is_dir():
                raise CheckpointError(f"this node has no folder {self.folder}; every node needs it")
            return self
        here = replace(self, folder=_download(self.name, _SMALL_FILES, self.folder.name))
        here.fetch_weights()
        return here

    def has(self, filename: str) -> bool:
        return (self.folder / filename).exists()

    @property
    def has_adapter(self) -> bool:
        """Whether the folder has PEFT's files, as a LoRA does."""
        return self.has("adapter_config.json") or any(self.folder.glob("adapter_model.*"))

    def read_json(self, filename: str = "config.json") -> dict[str, Any]:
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
        if self.is_in_mistral_format:
            renames = (*tensor_names.RENAMES, *renames)
        for name in self.weight_files:
            if paths := self._list_shards(name):
                return TensorFiles(paths, renames)
        raise self._lacks(f"weights in {' or '.join(self.weight_files)}")

    def _lacks(self, what: str) -> CheckpointError:
        advice = f", but holds an adapter; {ADAPTER_ADVICE}" if self.has_adapter else ""
        return CheckpointError(f"{self.name} has no {what}{advice}")

    def _list_shards(self, name: str) -> list[Path]:
        if self.has(name):
            return [self.folder / name]
        if not self.has(index := f"{name}.index.json"):
            return []
        shards = self.read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise CheckpointError(f"{index} of {self.name} has no weight_map")
        return [self.folder / shard for shard in sorted(set(map(str, shards.values())))]


def _download(name: str, files: _Files, revision: str | None = None) -> Path:
    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=files.wanted, ignore_patterns=files.unwanted
        )
    except HFValidationError:
        reason = "it is not a folder, nor a hub name such as owner/model"
    except GatedRepoError:
        reason = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except RepositoryNotFoundError:
        reason = "it is not a folder, and the hub has no such model (a private one needs HF_TOKEN)"
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else first_line(error)
        reason = f"it is not a folder, nor downloaded, and the hub did not supply it ({cause})"
    else:
        return Path(folder)
    raise CheckpointError(f"cannot load {name!r}: {reason}")
