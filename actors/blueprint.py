"""Works out, from the settings and the checkpoints' small files, what every worker will hold."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import psutil

from eyrie.cluster.cores import describe_cores
from eyrie.cluster.errors import StartupError
from eyrie.cluster.scheduler import Limits
from eyrie.cluster.settings import NO_DRAFTER, Settings
from eyrie.cluster.topology import DRAFTER, ENCODER, Address, balance_stages, split_layers
from eyrie.models.checkpoint import Checkpoint
from eyrie.models.drafters.interface import DrafterPlan
from eyrie.models.drafters.plan import EaglePlan, bundled_for, verifier_of
from eyrie.models.errors import CheckpointError
from eyrie.models.multimodal import MultimodalModel
from eyrie.models.placement import Placement
from eyrie.models.target import Target
from eyrie.models.weights import Weights

PAGE_SIZE = 16


@dataclass(frozen=True)
class Blueprint:
    """Plain data: each worker builds itself from a copy."""

    target: Target
    drafter: DrafterPlan | None
    stages: tuple[range, ...]
    placement: Placement
    limits: Limits
    max_model_len: int
    image_settings: Mapping[str, Any]
    stage_cores: tuple[frozenset[int], ...] = ()

    @classmethod
    def draw(cls, settings: Settings) -> Self:
        """Refuse what cannot work, and only then download the target's weights."""
        check_cores(settings)
        blueprint = cls.sketch(settings)
        blueprint.target.fetch_weights()
        return blueprint

    @classmethod
    def sketch(cls, settings: Settings) -> Self:
        """The same, short of the target's weights."""
        target, own_drafter = _find_target(settings.target_name)
        spec = target.spec
        sizes = settings.stage_layers or balance_stages(spec.layer_costs, settings.num_stages)
        stages = split_layers(spec.num_layers, sizes)
        drafter = _choose_drafter(settings, target, own_drafter)
        placement = Placement.on_cpu(settings.dtype)
        limits = _size_limits(settings, target, drafter, placement)
        max_model_len = _fit_max_model_len(settings, target, limits)
        images, cores = settings.image_settings, tuple(settings.stage_cores or ())
        return cls(target, drafter, stages, placement, limits, max_model_len, images, cores)

    @property
    def addresses(self) -> list[Address]:
        encoder = [ENCODER] if self.target.vision else []
        stages = [Address("stage", rank) for rank in range(len(self.stages))]
        return encoder + stages + ([DRAFTER] if self.drafter else [])

    def cores_of(self, address: Address) -> frozenset[int] | None:
        """The drafter takes turns with the last stage. The encoder goes wherever there is room."""
        if address == ENCODER or not self.stage_cores:
            return None
        return self.stage_cores[-1 if address == DRAFTER else address.rank]

    def target_weights(self) -> Weights:
        return Weights(self.target.tensors(), self.placement)

    def vision_model(self) -> MultimodalModel | None:
        if self.target.vision is None:
            return None
        return self.target.vision(self.target.checkpoint, self.target.spec, self.image_settings)


def _find_target(name: str) -> tuple[Target, Checkpoint | None]:
    """The target, and any drafter that comes with it. `name` may be that of the drafter."""
    checkpoint = Checkpoint.find(name)
    if verifier := verifier_of(checkpoint):
        try:
            return Target.read(Checkpoint.find(verifier)), checkpoint
        except CheckpointError as error:
            raise CheckpointError(
                f"{name} is a drafter for another model: {error}. "
                "Name that model's copy as MODEL, and pass this as --drafter"
            ) from None
    target = Target.read(checkpoint)
    return target, bundled_for(target)


def _choose_drafter(
    settings: Settings, target: Target, default: Checkpoint | None
) -> DrafterPlan | None:
    name = settings.drafter_name
    if name == NO_DRAFTER or settings.draft_length == 0:
        return None
    if checkpoint := Checkpoint.find(name) if name else default:
        taps = settings.speculative_config.eagle_aux_hidden_state_layer_ids
        return EaglePlan.read(checkpoint, target, taps)
    if settings.draft_length:
        raise StartupError(
            f"--num-speculative-tokens is {settings.draft_length}, but no drafter is bundled for "
            f"{settings.target_name}; name one with --drafter"
        )
    return None


def check_cores(settings: Settings) -> None:
    """Call it on the machine that the stages will run on."""
    for cores in settings.stage_cores or ():
        if absent := cores - (usable := frozenset(os.sched_getaffinity(0))):
            raise StartupError(
                f"--stage-cores names core {min(absent)}, "
                f"but this process may use only {describe_cores(usable)}"
            )


def _size_limits(
    settings: Settings, target: Target, drafter: DrafterPlan | None, placement: Placement
) -> Limits:
    if settings.kv_cache_memory_bytes > (memory := psutil.virtual_memory().total):
        raise StartupError(
            f"--kv-cache-memory-bytes is {settings.kv_cache_memory_bytes}, "
            f"but the machine has {memory} bytes"
        )
    # Every worker is on the one CPU, so a page's bytes on all of them come from one budget.
    kv_width = target.spec.kv_width + (drafter.kv_width if drafter else 0)
    page_bytes = PAGE_SIZE * kv_width * placement.dtype.itemsize
    draft_length = (settings.draft_length or drafter.num_speculative_tokens) if drafter else 0
    return Limits(
        num_pages=settings.kv_cache_memory_bytes // page_bytes,
        page_size=PAGE_SIZE,
        image_cache_bytes=settings.encoder_cache_memory_bytes,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        num_speculative_tokens=draft_length,
        adapt_drafts=draft_length > 0 and settings.draft_length is None,
    )


def _fit_max_model_len(settings: Settings, target: Target, limits: Limits) -> int:
    wanted, trained = settings.max_model_len, target.spec.max_positions
    room = max(0, limits.max_request_tokens)
    if wanted and wanted > trained:
        raise StartupError(f"--max-model-len is {wanted}, but the model's limit is {trained}")
    if room < (wanted or 2):
        raise StartupError(
            f"--kv-cache-memory-bytes {settings.kv_cache_memory_bytes} holds {room} tokens, but "
            f"{wanted or 'at least 2'} are needed; raise it or lower --max-model-len"
        )
    return wanted or min(trained, room)
