"""Eagle-3 as EAGLE, SpecForge and AngelSlim store it: a Llama config with a few more keys."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveInt

from eyrie.models.drafters.eagle3 import Eagle3Spec, default_boundaries
from eyrie.models.drafters.formats.reading import Reading, eagle3_decoder, layer_type_of
from eyrie.models.families.qwen2_5_vl import with_axes_in_blocks
from eyrie.models.families.qwen3_vl import with_axes_in_turn
from eyrie.models.spec import DecoderSpec


class _Nested(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False


class _Options(BaseModel):
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    eagle_config: _Nested | None = None
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


def recognises(raw: dict[str, Any], tensors: Container[str]) -> bool:
    """Its config can pass for a one-layer Llama's, as the first EAGLE's does."""
    return (
        not raw.keys().isdisjoint(_Options.model_fields)
        or "eagle3" in str(raw.get("architectures")).lower()
        or "layers.0.hidden_norm.weight" in tensors
    )


def read(raw: dict[str, Any], target: DecoderSpec, tensors: Container[str]) -> Reading:
    options = _Options.model_validate(raw)
    nested = options.eagle_config or _Nested()
    decoder = _with_axes(eagle3_decoder(raw, layer_type_of(tensors)), raw)
    # Ids at the top level are boundaries. Nested ones name layers, and mean their outputs.
    outputs = [number + 1 for number in nested.eagle_aux_hidden_state_layer_ids or ()]
    boundaries = options.eagle_aux_hidden_state_layer_ids or outputs or default_boundaries(target)
    spec = Eagle3Spec(
        decoder=decoder,
        boundaries=tuple(sorted(boundaries)),
        target_width=options.target_hidden_size or decoder.width,
        draft_vocab_size=options.draft_vocab_size or decoder.vocab_size,
        fc_bias="fc.bias" in tensors,
        norm_before_fc=options.norm_before_fc or nested.norm_before_fc,
        fc_norm=options.fc_norm,
        norm_before_residual=options.norm_before_residual,
        norm_output=options.norm_output,
    )
    if not nested.use_aux_hidden_state:
        spec = replace(
            spec,
            boundaries=(target.num_layers,),
            target_width=decoder.width,
            target_norm_eps=target.norm_eps,
        )
    return Reading(spec)


def _with_axes(decoder: DecoderSpec, raw: dict[str, Any]) -> DecoderSpec:
    """These trainers use three-axis positions if the drafter's own config has them."""
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    if not (sections := rope.get("mrope_section")):
        return decoder
    spread = with_axes_in_turn if rope.get("mrope_interleaved") else with_axes_in_blocks
    return spread(decoder, sections)
