"""Eagle-3 as the `speculators` package stores it. Its layer ids mean what Eyrie's do."""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from eyrie.models.drafters.eagle3 import FC_NORM, INPUT_NORM, Eagle3Spec, default_aux_layer_ids
from eyrie.models.drafters.formats.drafter_config import (
    DrafterConfig,
    layer_type_of,
    read_decoder,
)
from eyrie.models.errors import CheckpointError
from eyrie.models.spec import DecoderSpec


class ProposalMethod(BaseModel):
    proposal_type: str = "greedy"
    speculative_tokens: PositiveInt = 3


class Verifier(BaseModel):
    name_or_path: str | None = None
    architectures: list[str] = []


class SpeculatorsConfig(BaseModel):
    algorithm: str = "eagle3"
    default_proposal_method: str = "greedy"
    proposal_methods: list[ProposalMethod] = Field([ProposalMethod()], min_length=1)
    verifier: Verifier = Verifier()


class _AnyKind(BaseModel):
    speculators_config: SpeculatorsConfig = SpeculatorsConfig()


class Eagle3Config(BaseModel):
    """config.json. The defaults are those of the `speculators` package."""

    architectures: list[str] = ["Eagle3Speculator"]
    speculators_model_type: str = "eagle3"
    speculators_config: SpeculatorsConfig = SpeculatorsConfig()
    transformer_layer_config: dict[str, Any]
    draft_vocab_size: PositiveInt = 32000
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    def describe(self, target: DecoderSpec, tensors: Collection[str] = ()) -> Eagle3Spec:
        # Some trainers copy the target's mrope_section into these, but train on plain indices.
        layers = self.transformer_layer_config
        decoder = read_decoder(layers, layers.get("model_type") or layer_type_of(tensors))
        aux_layer_ids = self.eagle_aux_hidden_state_layer_ids or default_aux_layer_ids(target)
        return Eagle3Spec(
            decoder=decoder,
            aux_layer_ids=tuple(sorted(aux_layer_ids)),
            target_size=self.target_hidden_size or decoder.hidden_size,
            draft_vocab_size=self.draft_vocab_size,
            norm_before_fc=self.norm_before_fc or INPUT_NORM in tensors,
            fc_norm=self.fc_norm or FC_NORM in tensors,
            norm_before_residual=self.norm_before_residual,
            norm_output=self.norm_output,
        )


def recognises(raw: dict[str, Any]) -> bool:
    return "speculators_model_type" in raw


def read(raw: dict[str, Any], target: DecoderSpec, tensors: Collection[str]) -> DrafterConfig:
    if (kind := raw["speculators_model_type"]) != "eagle3":
        raise CheckpointError(f"its speculators_model_type is {kind!r}, not 'eagle3' or 'dflash'")
    config = Eagle3Config.model_validate(raw)
    length = config.speculators_config.proposal_methods[0].speculative_tokens
    return DrafterConfig(config.describe(target, tensors), num_speculative_tokens=length)


def verifier_of(raw: dict[str, Any]) -> str | None:
    """The target that a drafter of any of the package's kinds names."""
    return _AnyKind.model_validate(raw).speculators_config.verifier.name_or_path
