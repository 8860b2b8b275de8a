"""Checks that a drafter fits its target. One that does not would run, but never be accepted."""

import logging
from collections import UserDict

import torch
from torch import Tensor

from eyrie.models.backends.select import META
from eyrie.models.drafters.chain import TARGET_NORM, ChainSpec, target_ids
from eyrie.models.drafters.dflash import DFlashSpec
from eyrie.models.drafters.formats.drafter_config import DrafterConfig
from eyrie.models.drafters.spec import DrafterSpec
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.linear_method import LinearMethod
from eyrie.models.loading.tensor_files import TensorFiles
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec

logger = logging.getLogger(__name__)

_LEFT_FROM_TRAINING = ("t2d", "verifier_", ".inv_freq")
_LEFT_FROM_QUANTIZATION = ("_scale", "_zero_point", ".weight_shape", ".g_idx")


def check_dimensions(spec: DrafterSpec, target: DecoderSpec) -> None:
    mismatches = []
    if spec.target_size != target.hidden_size:
        mismatches.append(
            f"it reads hidden states of width {spec.target_size}, "
            f"the target's are {target.hidden_size}"
        )
    if spec.decoder.vocab_size != target.vocab_size:
        mismatches.append(
            f"its vocabulary has {spec.decoder.vocab_size} tokens, the target's {target.vocab_size}"
        )
    if len(set(spec.aux_layer_ids) & set(range(target.num_layers + 1))) != len(spec.aux_layer_ids):
        mismatches.append(
            f"it reads the auxiliary layers {list(spec.aux_layer_ids)}, which must be distinct and "
            f"within the target's {target.num_layers} (eagle_aux_hidden_state_layer_ids in "
            "--speculative-config replaces them)"
        )
    reads_only_last = isinstance(spec, ChainSpec) and spec.target_norm_eps is not None
    if reads_only_last and spec.aux_layer_ids != (target.num_layers,):
        mismatches.append(
            f"it can read only layer {target.num_layers}, not {list(spec.aux_layer_ids)}"
        )
    if mismatches:
        raise CheckpointError("; ".join(mismatches))


def check_tensors(config: DrafterConfig, tensors: TensorFiles) -> None:
    spec, quantization = config.spec, config.quantization
    hidden_size, vocab_size = spec.decoder.hidden_size, spec.decoder.vocab_size
    _check_vocabulary(spec, tensors)
    modules = {name.partition(".")[0] for name in tensors}
    for name in ("embed_tokens", "lm_head"):
        if name not in modules and hidden_size != spec.target_size:
            raise CheckpointError(
                f"it has no {name}.weight, and at hidden size {hidden_size} "
                f"cannot borrow one of {spec.target_size}"
            )
    borrowed = {
        "d2t": (spec.draft_vocab_size,),
        "embed_tokens.weight": (vocab_size, hidden_size),
        "lm_head.weight": (spec.draft_vocab_size, hidden_size),
        f"{TARGET_NORM}.weight": (spec.target_size,),
    }
    tracked = _ReadTracker(
        {name: torch.empty(shape, device="meta") for name, shape in borrowed.items()}
    )
    tracked.update(tensors.meta_tensors())
    config.drafter(Weights(tracked, META, LinearMethod(quantization)), spec, 1, 1)
    unread = (name for name in tensors if name not in tracked.read)
    harmless = _LEFT_FROM_TRAINING + _LEFT_FROM_QUANTIZATION * bool(quantization)
    if unused := [name for name in unread if not any(part in name for part in harmless)]:
        if isinstance(spec, DFlashSpec):  # it has many variants, which add tensors to its own
            raise CheckpointError(
                f"it has the tensor {unused[0]}, which DFlash with its config has no use for"
            )
        logger.warning(
            "The drafter's config has no use for its tensors %s, so it may draft badly", unused
        )


def _check_vocabulary(spec: DrafterSpec, tensors: TensorFiles) -> None:
    size, vocab_size = spec.draft_vocab_size, spec.decoder.vocab_size
    if "d2t" not in tensors:
        if size != vocab_size:
            raise CheckpointError(
                f"it drafts {size} of {vocab_size} tokens, but has no d2t to say which"
            )
        return
    check_d2t(spec, tensors.peek("d2t"))


def check_d2t(spec: DrafterSpec, offsets: Tensor) -> None:
    """Its values are checked only once they have been downloaded."""
    size, vocab_size = spec.draft_vocab_size, spec.decoder.vocab_size
    if offsets.shape != (size,):
        raise CheckpointError(
            f"its d2t has shape {list(offsets.shape)}, but it drafts {size} tokens"
        )
    if offsets.is_meta:
        return
    ids = target_ids(offsets)
    if size < vocab_size and not offsets.any():
        logger.warning("The drafter's d2t is all zeros, as it is when a trainer never filled it")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise CheckpointError(
            f"its d2t reaches from token {int(ids.min())} to {int(ids.max())}, "
            f"but the vocabulary has {vocab_size}"
        )


class _ReadTracker(UserDict[str, Tensor]):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.read.add(name)
        return self.data[name]
