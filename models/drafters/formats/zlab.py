"""DFlash as its authors at Z Lab store it: a Qwen3 config with a `dflash_config`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from eyrie.models.drafters.dflash import DFlashDrafter, DFlashSpec
from eyrie.models.drafters.formats.drafter_config import DrafterConfig, read_decoder
from eyrie.models.errors import CheckpointError
from eyrie.models.spec import DecoderSpec

_SLIDING, _FULL = "sliding_attention", "full_attention"


class _Options(BaseModel):
    """Each may be in `dflash_config`, or else at the top level."""

    mask_token_id: int
    block_size: PositiveInt = 16
    num_hidden_layers: PositiveInt
    num_target_layers: PositiveInt | None = None
    target_layer_ids: list[int] | None = Field(None, min_length=1)  # their outputs are read
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    sample_from_anchor: bool = False
    input_embedding_scale: PositiveFloat | None = None
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: NonNegativeFloat | None = None
    layer_types: list[str] | None = None
    sliding_window: PositiveInt | None = None
    is_causal: bool | None = None  # in every layer; by default only sliding ones are
    # These are vLLM's.
    causal: bool | None = None
    use_swa: bool = False  # every layer slides, unless `layer_types` says which
    swa_window_size: PositiveInt | None = None
    is_neox_style: bool = True
    use_aux_hidden_state: Literal[True] = True


def recognises(raw: dict[str, Any]) -> bool:
    return "dflash_config" in raw or raw.get("architectures") == ["DFlashDraftModel"]


def read(raw: dict[str, Any], target: DecoderSpec, tensors: Collection[str]) -> DrafterConfig:
    nested = raw.get("dflash_config") or {}
    # Variants of DFlash keep its architecture's name, and turn their changes on here.
    if unknown := [key for key in nested if nested[key] and key not in _Options.model_fields]:
        raise CheckpointError(
            f"its dflash_config sets {', '.join(unknown)}, which plain DFlash does not have"
        )
    options = _Options.model_validate(raw | nested)
    decoder = replace(
        _read_layers(raw, options),
        # Its authors scale its embeddings as the target does, unless its config says otherwise.
        embedding_scale=options.input_embedding_scale or target.embedding_scale,
        logit_scale=options.output_multiplier,
        logit_cap=options.final_logit_softcapping,
    )
    spec = DFlashSpec(
        decoder=decoder,
        aux_layer_ids=tuple(number + 1 for number in _target_layer_ids(options, target)),
        target_size=options.target_hidden_size or decoder.hidden_size,
        draft_vocab_size=options.draft_vocab_size or decoder.vocab_size,
        block_size=options.block_size,
        mask_token_id=options.mask_token_id,
        sample_from_anchor=options.sample_from_anchor,
        holds_window=False,
    )
    return DrafterConfig(spec, DFlashDrafter, spec.num_drafts)


def _read_layers(raw: dict[str, Any], options: _Options) -> DecoderSpec:
    named = options.layer_types or [_FULL] * options.num_hidden_layers
    kinds = [_SLIDING] * len(named) if options.use_swa and _SLIDING not in named else named
    window = options.swa_window_size or options.sliding_window
    if _SLIDING in kinds and not window:
        raise CheckpointError("it has sliding layers, but no sliding_window")
    windows = {"layer_types": kinds, "sliding_window": window, "use_sliding_window": bool(window)}
    is_causal = options.causal if options.is_causal is None else options.is_causal
    return (
        read_decoder(raw | windows, "qwen3")
        .with_rope(is_interleaved=not options.is_neox_style)
        .with_attention(
            lambda n: named[n] != _SLIDING if is_causal is None else not is_causal,
            is_bidirectional=True,
        )
    )


def _target_layer_ids(options: _Options, target: DecoderSpec) -> list[int]:
    """By default there is one for each of the drafter's layers, spread over the target's."""
    if named := options.target_layer_ids:
        if named != sorted(named):
            raise CheckpointError(f"its target_layer_ids are {named}, which do not ascend")
        return named
    count, depth = options.num_hidden_layers, options.num_target_layers or target.num_layers
    if count == 1:
        return [depth // 2]
    return [round(1 + n * (depth - 4) / (count - 1)) for n in range(count)]
