"""One adapter: what its files hold, checked once and then carried to the workers in the plan."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.downloads import check_disk, download
from eyrie.models.loading.hub import HubFile, Snapshot
from eyrie.models.loading.tensor_files import TensorFiles, list_file
from eyrie.models.lora.chat_format import find_own_eos, find_own_template, find_own_tokens
from eyrie.models.lora.config import CONFIG_FILE, MERGE_ADVICE, LoraConfig
from eyrie.models.lora.image_settings import find_own_image_settings
from eyrie.models.lora.tensor_names import MAGNITUDES, A, B, group_by_module, served_name
from eyrie.models.quantization.formats import FLOAT_DTYPES
from eyrie.models.spec import TensorNames

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MAX_RANK = 1024


class AdaptedModule(NamedTuple):
    tensor_names: Mapping[str, str]  # by part, such as `A`
    rank: int
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str | None  # in the API; None if it is MODEL, and so has the server's own names
    checkpoint: Checkpoint
    config: LoraConfig
    file_hash: bytes
    modules: Mapping[str, AdaptedModule]  # by their names in the served model
    num_in_encoder: int  # of those
    num_untrained: int  # further modules, whose B is still zero
    chat_template: str | None  # if it is not the base model's
    eos_token: str | None  # likewise
    own_tokens: tuple[str, ...]  # those of its tokenizer that the base model's lacks
    image_settings: Mapping[str, Any]  # those that differ from the base model's

    @classmethod
    def read(
        cls,
        name: str | None,
        checkpoint: Checkpoint,
        base: Checkpoint,
        names: TensorNames,
        encoder_modules: Sequence[str],
    ) -> Self:
        """It downloads the adapter's weights. They meet the model's shapes when that is built."""
        if base.is_in_mistral_format:
            raise CheckpointError(
                f"{base.name} is in Mistral's format, whose queries and keys are ordered unlike "
                "PEFT's; use a copy in transformers' format"
            )
        config = LoraConfig.parse(checkpoint.read_json(CONFIG_FILE))
        path, _ = _fetch(checkpoint)
        file_hash, tensors = _hash(path), TensorFiles([list_file(path)])
        if not (stored := group_by_module(tensors)):
            raise CheckpointError("it has no tensors")
        modules: dict[str, AdaptedModule] = {}
        for module, parts in stored.items():
            own = {part: tensors[tensor_name] for part, tensor_name in parts.items()}
            # Such as a tower's, after training on text. Leaving it out changes no result.
            if own.keys() == {A, B} and own[B].numel() and not own[B].any():
                continue
            _check_parts(module, own, config)
            if (served := served_name(module, names, encoder_modules)) in modules:
                raise CheckpointError(f"it adapts {served} twice, under different prefixes")
            modules[served] = AdaptedModule(parts, config.rank_of(module), config.scale_of(module))
        towers = tuple(f"{module}." for module in encoder_modules)
        return cls(
            name,
            checkpoint,
            config,
            file_hash,
            modules,
            sum(module.startswith(towers) for module in modules),
            len(stored) - len(modules),
            find_own_template(checkpoint, base),
            find_own_eos(checkpoint, base),
            find_own_tokens(checkpoint, base),
            find_own_image_settings(checkpoint, base) if encoder_modules else {},
        )

    @property
    def label(self) -> str:
        return self.name or self.checkpoint.name

    @cached_property
    def digest(self) -> bytes:
        """Of all that decides what the adapter computes."""
        scales = [module.scale for module in self.modules.values()]
        return hashlib.sha256(self.file_hash + repr(scales).encode()).digest()

    def tensors(self) -> TensorFiles:
        return TensorFiles([list_file(*_fetch(self.checkpoint))])

    def check_unchanged(self) -> None:
        """Training may go on writing to the folder, and workers must not load different steps."""
        if _hash(_fetch(self.checkpoint)[0]) != self.file_hash:
            raise CheckpointError(
                f"{self.checkpoint.name} on this node is not the adapter that was there at "
                "start-up; serve a copy that does not change, and is the same on every node"
            )

    @property
    def notice(self) -> str | None:
        if self.modules:
            return None
        return f"The adapter {self.label!r} is untrained: every B is zero, so it changes nothing"

    def describe(self) -> str:
        ranks = sorted({module.rank for module in self.modules.values()})
        facts = [f"{'DoRA' if self.config.use_dora else 'LoRA'} on {len(self.modules)} modules"]
        if ranks:
            facts.append(f"of rank {ranks[0]}" + f" to {ranks[-1]}" * (len(ranks) > 1))
        if self.num_in_encoder:
            facts.append(f"{self.num_in_encoder} of them in the vision encoder")
        if self.num_untrained:
            facts.append(f"and {self.num_untrained} untrained ones that change nothing")
        clauses = [", ".join(facts)]
        if trained_on := self.config.base_model_name_or_path:
            clauses.append(f"trained on {trained_on!r}")
        if self.chat_template:
            clauses.append("it has its own chat template")
        if self.image_settings:
            clauses.append(f"its own image settings are {json.dumps(self.image_settings)}")
        return f"Adapter {self.label!r}: {'; '.join(clauses)}"


def _fetch(checkpoint: Checkpoint) -> tuple[Path, list[HubFile]]:
    """The file of weights on this node, and what another node would download for it."""
    if not (filename := next(filter(checkpoint.has, _WEIGHT_FILES), None)):
        raise CheckpointError(
            f"this node has no {' or '.join(_WEIGHT_FILES)} in {checkpoint.name}; "
            "every node needs it"
        )
    source = checkpoint.source
    hub_files = [HubFile(source, filename)] if isinstance(source, Snapshot) else []
    check_disk(hub_files)
    download(hub_files)
    return checkpoint.folder / filename, hub_files


def _hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _check_parts(module: str, parts: Mapping[str, Tensor], config: LoraConfig) -> None:
    needed = {A: 2, B: 2} | ({MAGNITUDES: 1} if config.use_dora else {})
    if MAGNITUDES in parts and not config.use_dora:
        raise CheckpointError(f"{module} has a {MAGNITUDES}, but use_dora is off")
    for part, num_axes in needed.items():
        if (tensor := parts.get(part)) is None:
            raise CheckpointError(f"{module} has no {part}")
        if not tensor.numel():
            raise CheckpointError(
                f"{module}.{part} is empty; gather the weights of ZeRO-3 or FSDP before saving"
            )
        if tensor.ndim != num_axes:
            raise CheckpointError(
                f"{module}.{part} has shape {list(tensor.shape)}, but only linear layers can be "
                f"adapted, and not convolutions; {MERGE_ADVICE}"
            )
        if tensor.dtype not in FLOAT_DTYPES or not tensor.isfinite().all():
            raise CheckpointError(f"{module}.{part} must hold finite floats of 16 bits or more")
    if MAGNITUDES in parts and len(parts[MAGNITUDES]) != len(parts[B]):
        raise CheckpointError(f"{module} has a {MAGNITUDES} of another length than its {B}")
    if (ranks := {len(parts[A]), parts[B].shape[1]}) != {rank := config.rank_of(module)}:
        found = min(ranks - {rank})
        raise CheckpointError(f"{module} has rank {found}, but {CONFIG_FILE} gives it {rank}")
    if rank > _MAX_RANK:
        raise CheckpointError(
            f"{module} has rank {rank}, but the limit is {_MAX_RANK}; {MERGE_ADVICE}"
        )
