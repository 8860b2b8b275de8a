"""The output folder while a drafter is being made: what a rerun finds there, and may trust."""

import hashlib
import json
import shutil
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.training.conversations import Conversation
from eyrie.models.drafters.eagle3 import default_boundaries
from eyrie.models.errors import first_line
from eyrie.models.spec import DecoderSpec
from eyrie.models.target import Target
from eyrie.models.training.atomic import replacing
from eyrie.models.training.recipe import Recipe

_MARKER = ".eyrie-training"  # says that a rerun may overwrite what is in the folder
_STATE, _STATE_VERSION = "training-state.pt", 1


def check_is_free(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise StartupError(f"--out {folder} holds other files; choose a new or empty folder")


class View(NamedTuple):
    """What a drafter reads of its target, which is what is stored."""

    taps: tuple[int, ...]
    window: int | None

    @classmethod
    def usual(cls, target: DecoderSpec) -> Self:
        return cls(tuple(default_boundaries(target)), Recipe.window)


class Workspace:
    def __init__(
        self, folder: Path, settings: Settings, target: Target, view: View, max_tokens: int
    ) -> None:
        self.folder, self.view, self.max_tokens = folder, view, max_tokens
        self._settings = settings
        self._unusual_view = [] if view == View.usual(target.spec) else [view]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARKER).touch()
        self._claim(target)
        (folder / "features").mkdir(exist_ok=True)

    def image_settings(self, conversation: Conversation) -> dict[str, Any]:
        return self._settings.image_settings | dict(conversation.image_settings)

    def answer_path(self, conversation: Conversation, turn: int) -> Path:
        """Named for all that decides its content, so that a rerun can tell that it is done."""
        facts = [
            self._settings.model,
            self.image_settings(conversation),
            *conversation.identity,
            self.max_tokens,
            conversation.is_held_out,
            *self._unusual_view,
            *([turn] if turn else []),
        ]
        path = self.folder / "features" / f"{digest(facts)[:32]}.safetensors"
        if not (path.exists() or conversation.is_held_out):
            # One that was held out when it was answered serves as well for training.
            twin = self.answer_path(replace(conversation, is_held_out=True), turn)
            return twin if twin.exists() else path
        return path

    def answers_to(self, conversation: Conversation) -> list[Path]:
        paths = list(takewhile(Path.exists, (self.answer_path(conversation, n) for n in count())))
        cut = cut_short(self.answer_path(conversation, len(paths)))
        return [*paths, cut] if cut.exists() else paths

    def set_aside_drafter(self) -> None:
        """A rerun may well be shorter than the run before, so it must not destroy that one's."""
        if (self.folder / "model.safetensors").exists():
            (previous := self.folder / "previous").mkdir(exist_ok=True)
            for name in ("config.json", "model.safetensors", "README.md"):
                if (self.folder / name).exists():
                    with replacing(previous / name) as file:
                        shutil.copyfile(self.folder / name, file)
            print(f"The drafter that was there is now in {previous}.")

    def save_state(self, job: str, state: dict[str, Any]) -> None:
        with replacing(self.folder / _STATE) as file:
            torch.save({"version": _STATE_VERSION, "job": job, "state": state}, file)

    def load_state(self, job: str) -> dict[str, Any] | None:
        """That of an unfinished training, if it was the same job on the same answers."""
        if not (path := self.folder / _STATE).exists():
            return None
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            is_same = (saved["version"], saved["job"]) == (_STATE_VERSION, job)
        except Exception as error:  # a damaged file can make a reader raise almost anything
            raise StartupError(f"{path} is damaged ({first_line(error)}); delete it") from None
        if not is_same:
            print(f"{path} is from other data or settings, so training will start afresh.")
            return None
        print(f"Resuming from {path}. Delete it to answer more and start training afresh.")
        state: dict[str, Any] = saved["state"]
        return state

    def drop_state(self) -> None:
        (self.folder / _STATE).unlink(missing_ok=True)

    def _claim(self, target: Target) -> None:
        """A fine-tune's folder keeps its name when new weights make its answers stale."""
        marker, name = self.folder / _MARKER, str(self._settings.model)
        known, fingerprint = json.loads(marker.read_text() or "{}"), _fingerprint(target)
        if known.get(name, fingerprint) != fingerprint and (self.folder / "features").exists():
            raise StartupError(
                f"{self.folder / 'features'} holds answers from other weights or another template "
                f"of {name}; delete it, or choose another --out"
            )
        with replacing(marker) as file:
            file.write_text(json.dumps(known | {name: fingerprint}))


def cut_short(path: Path) -> Path:
    """Where an answer goes that a deadline ended. It is learnt from, until a rerun finishes it."""
    return path.with_suffix(".cut.safetensors")


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _fingerprint(target: Target) -> str:
    """From the chat template, and a few numbers of tensors from all over the model."""
    tensors, folder = target.tensors(), target.checkpoint.folder
    names = [name for name in sorted(tensors) if ".experts." not in name]  # those are thousands
    numbers = [tensors[name].flatten()[-16:].tolist() for name in names]
    return digest(
        [numbers, [path.read_text("utf-8") for path in sorted(folder.glob("chat_template.*"))]]
    )
