"""DFlash as the `speculators` package stores it. Its layer ids mean what Eyrie's do."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from eyrie.models.drafters.dflash import DFlashDrafter, DFlashSpec
from eyrie.models.drafters.formats.drafter_config import DrafterConfig, read_decoder
from eyrie.models.spec import DecoderSpec


class _Config(BaseModel):
    """config.json. The defaults are those of the `speculators` package."""

    transformer_layer_config: dict[str, Any]
    aux_hidden_state_layer_ids: list[int] = Field(min_length=1)
    mask_token_id: int
    block_size: PositiveInt = 8
    draft_vocab_size: PositiveInt = 32000
    target_hidden_size: PositiveInt | None = None
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False


def recognises(raw: dict[str, Any]) -> bool:
    return raw.get("speculators_model_type") == "dflash"


def read(raw: dict[str, Any], target: DecoderSpec, tensors: Collection[str]) -> DrafterConfig:
    config = _Config.model_validate(raw)
    layers = config.transformer_layer_config
    decoder = read_decoder(layers, layers.get("model_type") or "qwen3")
    ranges = [cache.attention_range for cache in decoder.caches]
    # The package builds Qwen3's layers, whatever type the config has.
    decoder = decoder.with_attention(head_norm="learnt").with_attention(
        lambda n: config.sliding_window_non_causal or not ranges[n].window, is_bidirectional=True
    )
    spec = DFlashSpec(
        # It is trained on the target's table and head as they are stored. So its embeddings are
        # never scaled, and its logits lack whatever the target does to its own.
        decoder=replace(decoder, logit_scale=target.logit_scale, logit_cap=target.logit_cap),
        aux_layer_ids=tuple(sorted(config.aux_hidden_state_layer_ids)),
        target_size=config.target_hidden_size or decoder.hidden_size,
        draft_vocab_size=config.draft_vocab_size,
        block_size=config.block_size,
        mask_token_id=config.mask_token_id,
        sample_from_anchor=config.sample_from_anchor,
        holds_window=True,
    )
    return DrafterConfig(spec, DFlashDrafter, spec.num_drafts)
