"""What the specs of all drafters with a checkpoint of their own have in common."""

from dataclasses import dataclass

from eyrie.models.spec import DecoderSpec


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    decoder: DecoderSpec  # the drafter's own layers
    aux_layer_ids: tuple[int, ...]
    target_size: int  # the width of the hidden states that it reads
    draft_vocab_size: int
