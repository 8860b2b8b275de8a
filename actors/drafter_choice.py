"""Finds the target that the settings name, and chooses its drafter."""

import logging

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import NO_DRAFTER, Settings
from eyrie.models.drafters.gemma4_assistant import (
    AssistantPlan,
    can_assist,
    is_assistant,
    published_for,
)
from eyrie.models.drafters.interface import DrafterPlan
from eyrie.models.drafters.mtp import find_mtp, read_mtp
from eyrie.models.drafters.plan import CheckpointPlan, bundled_for, verifier_of
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target

logger = logging.getLogger(__name__)


def find_target(checkpoint: Checkpoint) -> tuple[Target, Checkpoint | None]:
    """The target, and the drafter that comes with it if one does. It may be given a drafter."""
    if verifier := verifier_of(checkpoint):
        try:
            return Target.read(Checkpoint.find(verifier)), checkpoint
        except CheckpointError as error:
            raise CheckpointError(
                f"{checkpoint.name} is a drafter for another model: {error}. "
                "Name that model's copy as MODEL, and pass this as --drafter"
            ) from None
    target = Target.read(checkpoint)
    return target, bundled_for(target)


def choose_drafter(
    settings: Settings, target: Target, default: Checkpoint | None
) -> DrafterPlan | None:
    name = settings.drafter_name
    if name == NO_DRAFTER or settings.draft_length == 0 or settings.speculative_config.is_ngram:
        return None
    is_mtp = settings.speculative_config.method == "mtp"
    if can_assist(target) and (
        name in (None, settings.target_name) if is_mtp else not (name or default)
    ):
        return _find_assistant(settings, target, is_needed=is_mtp or bool(settings.draft_length))
    if is_mtp and not can_assist(target):
        if name not in (None, settings.target_name):
            raise StartupError(
                f"the method mtp uses the modules in the target's own checkpoint, not {name}"
            )
        return read_mtp(target, settings.draft_length)
    if checkpoint := Checkpoint.find(name) if name else default:
        if is_mtp or is_assistant(checkpoint):
            return _read_assistant(settings, checkpoint, target)
        aux_layer_ids = settings.speculative_config.eagle_aux_hidden_state_layer_ids
        return CheckpointPlan.read(checkpoint, target, aux_layer_ids, settings.draft_length)
    if find_mtp(target):
        return read_mtp(target, settings.draft_length)
    if settings.draft_length and not settings.learn_drafter:
        raise StartupError(
            f"--num-speculative-tokens is {settings.draft_length}, but no drafter is bundled for "
            f"{settings.target_name}; name one with --drafter"
        )
    return None


def _find_assistant(settings: Settings, target: Target, is_needed: bool) -> AssistantPlan | None:
    """The published assistant. Unless the settings ask for drafts, the server starts without it."""
    if (name := published_for(target)) is None:
        if is_needed:
            raise CheckpointError(
                f"no assistant is known for {target.checkpoint.name}; "
                "name its assistant with --drafter"
            )
        return None
    try:
        return _read_assistant(settings, Checkpoint.find(name), target)
    except CheckpointError as error:
        if is_needed:
            raise
        logger.warning("Serving without %s, which would speed up decoding: %s", name, error)
        return None


def _read_assistant(settings: Settings, checkpoint: Checkpoint, target: Target) -> AssistantPlan:
    if settings.speculative_config.eagle_aux_hidden_state_layer_ids:
        raise StartupError(
            f"{checkpoint.name} reads the target's KV; leave out eagle_aux_hidden_state_layer_ids"
        )
    return AssistantPlan.read(checkpoint, target)
