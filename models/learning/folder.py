"""The folder in which a learning drafter is kept, in the speculators format.

Its shape never changes, so replacing the one file of weights replaces the whole drafter at once.
"""

import fcntl
import filecmp
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eyrie.models.drafters.formats import speculators
from eyrie.models.drafters.plan import verifier_of
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.training.atomic import replacing

_CONFIG, _WEIGHTS, _ORIGINAL = "config.json", "model.safetensors", "original"
_OTHER_MODELS = "params.json", "*.safetensors", "pytorch_model*.bin"  # our files would hide them
_VERSION = "eyrie_promotions"  # in the weights' metadata


@dataclass(frozen=True)
class DrafterFolder:
    path: Path
    target_name: str

    def find(self) -> Checkpoint | None:
        """The drafter that is there. Files that learning would overwrite wrongly are refused."""
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"--learn-drafter {self.path} is not a folder")
        has_weights = (self.path / _WEIGHTS).exists()
        if (self.path / _CONFIG).exists():
            checkpoint = Checkpoint.find(str(self.path))
            if has_weights and speculators.recognises(checkpoint.read_config()):
                return checkpoint
        elif has_weights:
            if self.read_version() is not None:  # the first write was cut off
                return None
        elif not any(any(self.path.glob(pattern)) for pattern in _OTHER_MODELS):
            return None
        raise CheckpointError(
            f"--learn-drafter {self.path} holds something other than a drafter in the speculators "
            f"format with one {_WEIGHTS}; give a new folder, and pass a drafter as --drafter"
        )

    def lock(self) -> None:
        """Hold the folder until this process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"another server is learning in {self.path}; give --learn-drafter a folder of "
                "its own, or serve that drafter with --drafter"
            ) from None
        except OSError as error:
            raise CheckpointError(f"--learn-drafter {self.path}: {error.strerror}") from None
        if not os.access(self.path, os.W_OK):
            raise CheckpointError(
                f"--learn-drafter {self.path} is read-only; give a folder that can be written, "
                "and pass a drafter as --drafter"
            )

    def read_version(self) -> int | None:
        """The number of promotions so far, or None if the weights were not learnt here."""
        try:
            with safe_open(self.path / _WEIGHTS, "pt") as file:
                version = (file.metadata() or {}).get(_VERSION)
        except SafetensorError:
            return None
        return None if version is None else int(version)

    def write(self, config: bytes, tensors: Mapping[str, Tensor], version: int) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        stored = self.find()
        is_own = stored and verifier_of(stored) == self.target_name
        is_own = is_own and self.read_version() is not None
        if stored and not is_own:
            self._keep_original()
        # A worker may read the header before a promotion and the tensors after it. A version of
        # fixed width keeps them at their offsets.
        with replacing(self.path / _WEIGHTS) as file:
            save_file(dict(tensors), file, {"format": "pt", _VERSION: f"{version:010}"})
        if not is_own:
            with replacing(self.path / _CONFIG) as file:
                file.write_bytes(config)

    def _keep_original(self) -> None:
        """A drafter from another training, or for another model, may have taken days to make."""
        names = chain([_ORIGINAL], (f"{_ORIGINAL}-{number}" for number in count(2)))
        for kept in (self.path / name for name in names):
            if not (kept / _WEIGHTS).exists():
                break
            if filecmp.cmp(kept / _WEIGHTS, self.path / _WEIGHTS, shallow=False):
                return  # an earlier write got this far
        kept.mkdir(exist_ok=True)
        for name in _CONFIG, _WEIGHTS:
            with replacing(kept / name) as file:
                shutil.copyfile(self.path / name, file)
