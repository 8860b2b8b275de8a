"""The output folder of a training run: its stored features, its saved state and its drafter."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.cli.train.conversations import TrainingConversation
from eyrie.models.drafters.eagle3 import default_aux_layer_ids
from eyrie.models.errors import first_line
from eyrie.models.loading.hub import NAMED_TEMPLATES
from eyrie.models.spec import DecoderSpec
from eyrie.models.target import Target
from eyrie.models.training.atomic import replacing
from eyrie.models.training.recipe import Recipe

_MARKER = ".eyrie-training"  # says that a rerun may overwrite what is in the folder
_STATE, _STATE_VERSION = "training-state.pt", 1
_WEIGHTS = "model.safetensors"
# These decide a model's prompts and completions. Several may hold a chat template.
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "params.json",
    "tekken.json",
    NAMED_TEMPLATES,
)


def check_is_free(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise StartupError(f"--out {folder} holds other files; choose a new or empty folder")


class FeatureSpec(NamedTuple):
    """The hidden states that a drafter reads, and that are therefore stored."""

    aux_layer_ids: tuple[int, ...]
    window: int | None

    @classmethod
    def usual(cls, target: DecoderSpec) -> Self:
        return cls(tuple(default_aux_layer_ids(target)), Recipe.window)


class Workspace:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        target: Target,
        feature_spec: FeatureSpec,
        max_tokens: int,
    ) -> None:
        self.folder, self.feature_spec, self.max_tokens = folder, feature_spec, max_tokens
        self._settings = settings
        self._has_usual_spec = feature_spec == FeatureSpec.usual(target.spec)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARKER).touch()
        self._claim(target)
        (folder / "features").mkdir(exist_ok=True)

    def image_settings(self, conversation: TrainingConversation) -> dict[str, Any]:
        return self._settings.image_settings | dict(conversation.image_settings)

    def feature_path(self, conversation: TrainingConversation, turn: int) -> Path:
        """The file is named for all that decides its content, so that a rerun can reuse it.

        The name is part of the stored format. It leaves out the usual `FeatureSpec` and turn 0.
        """
        facts = [
            self._settings.model,
            self.image_settings(conversation),
            *conversation.identity,
            self.max_tokens,
            conversation.is_held_out,
            *([] if self._has_usual_spec else [self.feature_spec]),
            *([turn] if turn else []),
        ]
        path = self.folder / "features" / f"{digest(facts)[:32]}.safetensors"
        if not (path.exists() or conversation.is_held_out):
            # Features that were recorded as held out are as good for training.
            held_out_path = self.feature_path(replace(conversation, is_held_out=True), turn)
            return held_out_path if held_out_path.exists() else path
        return path

    def features_of(self, conversation: TrainingConversation) -> list[Path]:
        paths = list(takewhile(Path.exists, (self.feature_path(conversation, n) for n in count())))
        cut = partial_path(self.feature_path(conversation, len(paths)))
        return [*paths, cut] if cut.exists() else paths

    def write_drafter(self, files: Mapping[str, bytes]) -> None:
        """Another drafter that is in the folder is moved to a subfolder of its own."""
        if (self.folder / _WEIGHTS).exists() and not _holds(self.folder, files):
            self._set_aside_drafter()
        with ExitStack() as stack:  # so that a full disk replaces none of the files
            for name, content in files.items():
                stack.enter_context(replacing(self.folder / name)).write_bytes(content)

    def save_state(self, job: str, state: dict[str, Any]) -> None:
        with replacing(self.folder / _STATE) as file:
            torch.save({"version": _STATE_VERSION, "job": job, "state": state}, file)

    def load_state(self, job: str) -> dict[str, Any] | None:
        """The saved state of this job, if it is unfinished.

        Another job's state is set aside for it.
        """
        path = self.folder / _STATE
        saved = _read_state(path)
        if saved and saved["job"] != job:
            kept = path.replace(self._state_set_aside(saved["job"]))
            print(f"{path} is from other data or settings, and is kept for them as {kept.name}.")
            saved = None
        if not saved and (own := self._state_set_aside(job)).exists():
            saved = _read_state(own.replace(path))
        if not saved:
            return None
        print(f"Resuming from {path}. Delete it to record more and start training afresh.")
        state: dict[str, Any] = saved["state"]
        return state

    def drop_state(self) -> None:
        (self.folder / _STATE).unlink(missing_ok=True)

    def _state_set_aside(self, job: str) -> Path:
        return (self.folder / _STATE).with_suffix(f".{job[:12]}.pt")

    def _set_aside_drafter(self) -> None:
        """The weights are copied last, so a folder that lacks them holds no drafter."""
        paths = (self.folder / name for name in ("config.json", "README.md", _WEIGHTS))
        files = {path.name: path.read_bytes() for path in paths if path.exists()}
        names = chain(["previous"], (f"previous-{number}" for number in count(2)))
        folders = (self.folder / name for name in names)
        kept = next(f for f in folders if not (f / _WEIGHTS).exists() or _holds(f, files))
        kept.mkdir(exist_ok=True)
        for name, content in files.items():
            with replacing(kept / name) as file:
                file.write_bytes(content)
        print(f"The drafter that was there is now in {kept}.")

    def _claim(self, target: Target) -> None:
        """Refuse stale features.

        A model keeps its name when a change to its files makes them stale.
        """
        marker, name = self.folder / _MARKER, str(self._settings.model)
        known, current = json.loads(marker.read_text() or "{}"), {}
        has_features = any(self.folder.glob("features/*"))
        for key, what, fingerprint in _fingerprints(name, target):
            if has_features and known.get(key, fingerprint) != fingerprint:
                raise StartupError(
                    f"{self.folder / 'features'} holds features from {what} of {name}; "
                    "delete it, or choose another --out"
                )
            current[key] = fingerprint
        with replacing(marker) as file:
            file.write_text(json.dumps(known | current))


def partial_path(path: Path) -> Path:
    """The path for a completion that a deadline ended.

    It is trained on until a rerun finishes it.
    """
    return path.with_suffix(".cut.safetensors")


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _holds(folder: Path, files: Mapping[str, bytes]) -> bool:
    paths = {folder / name: content for name, content in files.items()}
    return all(path.exists() and path.read_bytes() == content for path, content in paths.items())


def _read_state(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = saved["version"]
    except Exception as error:  # a damaged file can make a reader raise almost anything
        raise StartupError(f"{path} is damaged ({first_line(error)}); delete it") from None
    if version != _STATE_VERSION:
        raise StartupError(f"{path} is from a newer release of Eyrie; use that, or delete it")
    return saved


def _fingerprints(name: str, target: Target) -> Iterator[tuple[str, str, str]]:
    """For each thing that decides the completions: a key, words for a change, and a digest."""
    tensors, files, folder = target.tensors(), target.weight_files(), target.checkpoint.folder
    # There can be thousands of expert tensors.
    sampled = [
        key for key in sorted(tensors) if ".experts." not in key and tensors.is_within(key, files)
    ]
    numbers = [tensors[key].flatten()[-16:].tolist() for key in sampled]
    templates = [path.read_text("utf-8") for path in sorted(folder.glob("chat_template.*"))]
    yield name, "other weights or another template", digest([numbers, templates])
    for pattern in _MODEL_FILES:
        contents = {path.name: _content(path, target) for path in folder.glob(pattern)}
        yield f"{name}:{pattern}", f"another {pattern}", digest(contents)
    for adapter in target.adapters:
        facts = [
            adapter.digest.hex(),
            adapter.chat_template,
            adapter.eos_token,
            adapter.image_settings,
        ]
        yield f"{name}:adapter", "another version", digest(facts)


def _content(path: Path, target: Target) -> object:
    """Saving a model again changes its JSON's layout and version, but not the model."""
    if path.suffix != ".json":
        return path.read_text("utf-8")
    return target.checkpoint.read_json(path.name) | {"transformers_version": None}
