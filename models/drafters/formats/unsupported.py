"""Kinds of drafter that extend Eagle-3 or DFlash. Loaded as those, they would draft badly."""

from collections.abc import Collection
from typing import Any

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint

_KINDS = ("P-EAGLE", "DFlash2", "DSpark", "DSpine", "Domino", "XPress")
_MASK_EMBEDDING = "mask_embedding.pt"


def refuse_unsupported(
    checkpoint: Checkpoint, raw: dict[str, Any], tensors: Collection[str]
) -> None:
    labels = [raw.get(key) for key in ("speculators_model_type", "architectures", "model_type")]
    if isinstance(nested := raw.get("dflash_config"), dict):
        labels.append(nested.get("projector_type"))
    if "mask_hidden" in tensors:
        labels.append("peagle")
    for kind in _KINDS:
        if kind.replace("-", "").lower() in str(labels).lower():
            raise CheckpointError(
                f"it is a parallel drafter of the kind {kind}, which is not supported; "
                "use a DFlash, Eagle-3 or EAGLE drafter"
            )
    if checkpoint.has(_MASK_EMBEDDING):
        raise CheckpointError(f"it has its own {_MASK_EMBEDDING}, which is not supported")
