"""Finds a checkpoint by hub name or folder, and reads single tensors from it."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eyrie.models.errors import CheckpointError, first_line

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = "model*.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    is_from_hub: bool = False

    @classmethod
    def find(cls, name: str) -> Self:
        """Fetch all but the weights, so that an unsuitable model is refused before they are."""
        folder = Path(os.path.expanduser(name))  # noqa: PTH111 - `Path` raises for an unknown user
        if folder.is_dir():
            return cls(name, folder.resolve())
        if folder.exists():
            raise CheckpointError(f"{name} is a file; name the folder that holds config.json")
        return cls(name, _download(name, _SMALL_FILES), is_from_hub=True)

    def fetch_weights(self) -> None:
        if self.is_from_hub:
            # A snapshot's folder is named for its commit, so both downloads get one revision.
            _download(self.name, [_WEIGHT_FILES], revision=self.folder.name)

    def read_json(self, filename: str = "config.json") -> dict[str, Any]:
        try:
            content = json.loads((self.folder / filename).read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            raise CheckpointError(f"{self.name} has no {filename}") from None
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{filename} of {self.name} is unreadable: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} of {self.name} is not a JSON object")
        return content

    def tensors(self) -> "TensorFiles":
        return TensorFiles(self)


class TensorFiles(Mapping[str, Tensor]):
    """A checkpoint's tensors by name. Only those that are looked up are read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._paths: dict[str, Path] = {}
        self._shapes: dict[str, list[int]] = {}
        for path in self._list_files(checkpoint):
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    self._paths |= dict.fromkeys(names, path)
                    self._shapes |= {name: file.get_slice(name).get_shape() for name in names}
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"{path} is damaged or missing: {error}") from None
        if not self._paths:
            raise CheckpointError(f"{checkpoint.name} has no weights in {_WEIGHT_FILES}")

    def outline(self) -> dict[str, Tensor]:
        """Tensors with shapes and no data. Building a model from them checks that it fits."""
        return {name: torch.empty(shape, device="meta") for name, shape in self._shapes.items()}

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    @staticmethod
    def _list_files(checkpoint: Checkpoint) -> list[Path]:
        whole, index = checkpoint.folder / "model.safetensors", "model.safetensors.index.json"
        if whole.exists():
            return [whole]
        if not (checkpoint.folder / index).exists():
            return []
        shards = set(checkpoint.read_json(index).get("weight_map", {}).values())
        return [checkpoint.folder / shard for shard in sorted(shards)]


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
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
