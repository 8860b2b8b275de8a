"""Eagle-3 as EAGLE, SpecForge and AngelSlim store it: a Llama config with a few more keys."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveInt

from eyrie.models.drafters.eagle3 import FC_NORM, INPUT_NORM, Eagle3Spec, default_aux_layer_ids
from eyrie.models.drafters.formats.drafter_config import (
    DrafterConfig,
    layer_type_of,
    read_decoder,
)
from eyrie.models.families.qwen2_5_vl import with_sectioned_mrope
from eyrie.models.families.qwen3_vl import with_interleaved_mrope
from eyrie.models.spec import DecoderSpec


class _Nested(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False


class _Options(BaseModel):
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    aux_hidden_states_layer_ids: list[int] | None = None  # AngelSlim's
    eagle_config: _Nested | None = None
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


def recognises(raw: dict[str, Any], tensors: Collection[str]) -> bool:
    """The config can look like the first EAGLE's, so without the tensors this is a guess."""
    if tensors:
        return "layers.0.hidden_norm.weight" in tensors
    has_options = not raw.keys().isdisjoint(_Options.model_fields)
    return has_options or "eagle3" in str(raw.get("architectures")).lower()


def read(raw: dict[str, Any], target: DecoderSpec, tensors: Collection[str]) -> DrafterConfig:
    options = _Options.model_validate(raw)
    nested = options.eagle_config or _Nested()
    decoder = _with_axes(read_decoder(stored_layers(raw, tensors), layer_type_of(tensors)), raw)
    spec = Eagle3Spec(
        decoder=decoder,
        aux_layer_ids=tuple(sorted(_aux_layer_ids(options, nested, target))),
        target_size=options.target_hidden_size or decoder.hidden_size,
        draft_vocab_size=options.draft_vocab_size or decoder.vocab_size,
        fc_bias="fc.bias" in tensors,
        norm_before_fc=options.norm_before_fc or nested.norm_before_fc or INPUT_NORM in tensors,
        fc_norm=options.fc_norm or FC_NORM in tensors,
        norm_before_residual=options.norm_before_residual,
        norm_output=options.norm_output,
    )
    if not nested.use_aux_hidden_state:
        spec = replace(
            spec,
            aux_layer_ids=(target.num_layers,),
            target_size=decoder.hidden_size,
            target_norm_eps=target.norm_eps,
        )
    return DrafterConfig(spec)


def stored_layers(raw: dict[str, Any], tensors: Collection[str]) -> dict[str, Any]:
    """The config with the number of layers that the tensors have.

    Some configs keep the target's.
    """
    count = len({name.split(".")[1] for name in tensors if name.startswith("layers.")}) or 1
    kinds = (raw.get("layer_types") or [])[:count] if tensors else None
    return raw | {"num_hidden_layers": count, "layer_types": kinds or None}


def _aux_layer_ids(options: _Options, nested: _Nested, target: DecoderSpec) -> list[int]:
    usual = default_aux_layer_ids(target)
    if options.eagle_aux_hidden_state_layer_ids:
        return options.eagle_aux_hidden_state_layer_ids
    layers = nested.eagle_aux_hidden_state_layer_ids or options.aux_hidden_states_layer_ids
    if not layers:
        return usual
    # These keys name layers and mean their outputs. A few publishers put auxiliary ids there.
    are_boundaries = sorted(layers) == usual or target.num_layers in layers
    return layers if are_boundaries else [number + 1 for number in layers]


def _with_axes(decoder: DecoderSpec, raw: dict[str, Any]) -> DecoderSpec:
    """These trainers use M-RoPE if the drafter's own config has it."""
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    if not (sections := rope.get("mrope_section")):
        return decoder
    # AngelSlim, which alone writes modal_type, interleaves whatever the target does.
    is_interleaved = rope.get("mrope_interleaved") or raw.get("modal_type") == "VLM"
    spread = with_interleaved_mrope if is_interleaved else with_sectioned_mrope
    return spread(decoder, sections)
