"""Reads a drafter's own checkpoint in any format. Missing tensors come from the target."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from pydantic import ValidationError
from torch import Tensor

from eyrie.models.backends.interface import Backend
from eyrie.models.drafters.chain import MAX_ADAPTIVE_DRAFTS, TARGET_NORM, target_ids
from eyrie.models.drafters.dflash import DFlashSpec
from eyrie.models.drafters.formats import (
    flat_eagle,
    flat_eagle3,
    specforge,
    speculators,
    speculators_dflash,
    zlab,
)
from eyrie.models.drafters.formats.drafter_config import DrafterConfig
from eyrie.models.drafters.formats.unsupported import refuse_unsupported
from eyrie.models.drafters.interface import Drafter
from eyrie.models.drafters.validate import check_d2t, check_dimensions, check_tensors
from eyrie.models.errors import CheckpointError, first_line
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.kv_layout import KVLayout
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.linear_method import LinearMethod
from eyrie.models.loading.tensor_files import TensorFiles
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec
from eyrie.models.target import Target

BUNDLED = Path(__file__).parent / "bundled"
_RENAMES = ((r"^model\.", ""), (r"^midlayer\.", "layers.0."))


@dataclass(frozen=True)
class CheckpointPlan:
    """A `DrafterPlan` for EAGLE, Eagle-3 or DFlash."""

    checkpoint: Checkpoint
    target: Target
    drafter_config: DrafterConfig
    lookahead = 1
    reads_every_token = True

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        target: Target,
        aux_layer_ids: Sequence[int] | None = None,
        num_drafts: int | None = None,
    ) -> Self:
        """`aux_layer_ids` replace the ones that the checkpoint names.

        `num_drafts` is the draft length, if the user has fixed it.
        """
        with _reporting_errors(
            f"the drafter {checkpoint.name} does not fit {target.checkpoint.name}"
        ):
            # The config alone shows most mismatches. The tensors' names and shapes show the rest.
            _read(checkpoint, target.spec, (), aux_layer_ids)
            tensors = checkpoint.tensors(_RENAMES)
            drafter_config = _read(checkpoint, target.spec, tensors, aux_layer_ids)
            check_tensors(drafter_config, tensors)
        spec = drafter_config.spec
        if isinstance(spec, DFlashSpec) and num_drafts and num_drafts > spec.num_drafts:
            raise CheckpointError(
                f"--num-speculative-tokens is {num_drafts}, but a block of {checkpoint.name} holds "
                f"{spec.num_drafts} drafts; lower it or leave it out"
            )
        return cls(checkpoint, target, drafter_config)

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return self.drafter_config.spec.aux_layer_ids

    @property
    def kv_size_per_token(self) -> int:
        return self.drafter_config.spec.decoder.kv_size_per_token

    @property
    def activation_size_per_token(self) -> int:
        return 0

    @property
    def attention_range(self) -> AttentionRange:
        return KVLayout.single(self.drafter_config.spec.decoder.caches).group_ranges[0]

    @property
    def num_speculative_tokens(self) -> int:
        return self.drafter_config.num_speculative_tokens

    @property
    def min_draft_slots(self) -> int:
        spec = self.drafter_config.spec
        return spec.block_size if isinstance(spec, DFlashSpec) else 0

    @property
    def max_draft_length(self) -> int:
        if isinstance(spec := self.drafter_config.spec, DFlashSpec):
            return spec.num_drafts
        return max(MAX_ADAPTIVE_DRAFTS, self.num_speculative_tokens)

    def load(self, backend: Backend, num_pages: int, page_size: int) -> Drafter:
        weights = self.weights(backend)
        check_d2t(self.drafter_config.spec, weights["d2t"])
        return self.drafter_config.drafter(weights, self.drafter_config.spec, num_pages, page_size)

    def own_tensors(self) -> TensorFiles:
        return self.checkpoint.tensors(_RENAMES)

    def weights(self, backend: Backend) -> Weights:
        """The drafter's own tensors, and the target's in place of those that it leaves out."""
        own, target_weights = self.own_tensors(), self.target.weights(backend)
        names, size = self.target.spec.names, self.drafter_config.spec.draft_vocab_size
        borrowed: dict[str, Tensor] = {
            f"{TARGET_NORM}.weight": target_weights[f"{names.final_norm}.weight"]
        }
        if "d2t" not in own:
            borrowed["d2t"] = torch.zeros(size, dtype=torch.int64)
        if "embed_tokens.weight" not in own:
            borrowed["embed_tokens.weight"] = target_weights[f"{names.embeddings}.weight"]
        if not any(name.startswith("lm_head.") for name in own):
            vocabulary = target_ids(own["d2t"]) if "d2t" in own else None
            borrowed["lm_head.weight"] = self.target.read_head(vocabulary)
        method = LinearMethod(self.drafter_config.quantization)
        return Weights(ChainMap(borrowed, own), backend, method)  # type: ignore[arg-type]


def bundled_for(target: Target) -> Checkpoint | None:
    """The drafter that ships with Eyrie, if it was trained for this target."""
    checkpoint = Checkpoint("bundled", BUNDLED)
    is_for_target = target.checkpoint.name.lower() == str(verifier_of(checkpoint)).lower()
    return checkpoint if is_for_target else None


def verifier_of(checkpoint: Checkpoint) -> str | None:
    """The target that a checkpoint names, if it is a drafter in a format that can name one."""
    raw = checkpoint.read_config()
    if not speculators.recognises(raw):
        return None
    with _reporting_errors(f"cannot serve the drafter {checkpoint.name}"):
        refuse_unsupported(checkpoint, raw, ())
        return speculators.verifier_of(raw)


def _read(
    checkpoint: Checkpoint,
    target: DecoderSpec,
    tensors: Collection[str],
    aux_layer_ids: Sequence[int] | None,
) -> DrafterConfig:
    refuse_unsupported(checkpoint, raw := checkpoint.read_config(), tensors)
    if speculators_dflash.recognises(raw):
        reader = speculators_dflash.read
    elif speculators.recognises(raw):
        reader = speculators.read
    elif zlab.recognises(raw):
        reader = zlab.read
    elif flat_eagle3.recognises(raw, tensors):
        stored_names = checkpoint.tensors() if tensors else ()
        raw, reader = specforge.with_usual_meanings(raw, stored_names), flat_eagle3.read
    else:
        reader = flat_eagle.read
    quantization = checkpoint.quantization(raw)
    drafter_config = replace(reader(raw, target, tensors), quantization=quantization)
    if aux_layer_ids:
        drafter_config = replace(
            drafter_config,
            spec=replace(drafter_config.spec, aux_layer_ids=tuple(sorted(aux_layer_ids))),
        )
    check_dimensions(drafter_config.spec, target)
    return drafter_config


@contextmanager
def _reporting_errors(what: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise CheckpointError(f"{what}: in its config, {where}: {fault['msg']}") from None
    except Exception as error:  # our own, and the many kinds that transformers' validation raises
        raise CheckpointError(f"{what}: {first_line(error)}") from None
