"""Reads Eagle-3 checkpoints in the speculators format, and checks that they fit their target."""

from collections import ChainMap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from torch import Tensor

from eyrie.models.checkpoint import Checkpoint, TensorFiles
from eyrie.models.drafters.eagle3 import Eagle3Drafter, Eagle3Network, Eagle3Spec
from eyrie.models.errors import CheckpointError, first_line
from eyrie.models.families import llama
from eyrie.models.placement import NOWHERE, Placement
from eyrie.models.spec import DecoderSpec
from eyrie.models.target import Target
from eyrie.models.weights import Weights

BUNDLED = Path(__file__).parent / "bundled"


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

    def describe(self, target: DecoderSpec) -> Eagle3Spec:
        decoder = _describe_decoder(self.transformer_layer_config)
        boundaries = self.eagle_aux_hidden_state_layer_ids or default_boundaries(target)
        if self.norm_before_fc and self.fc_norm:
            raise CheckpointError("it sets both norm_before_fc and fc_norm")
        return Eagle3Spec(
            decoder,
            tuple(sorted(boundaries)),
            self.target_hidden_size or decoder.width,
            self.draft_vocab_size,
            norm_before_fc=self.norm_before_fc,
            fc_norm=self.fc_norm,
            norm_before_residual=self.norm_before_residual,
            norm_output=self.norm_output,
        )


def default_boundaries(target: DecoderSpec) -> list[int]:
    return [2, target.num_layers // 2, target.num_layers - 3]


@dataclass(frozen=True)
class Eagle3Plan:
    checkpoint: Checkpoint
    target: Target
    spec: Eagle3Spec
    num_speculative_tokens: int

    @classmethod
    def find(cls, name: str, target: Target) -> Self:
        return cls._read(Checkpoint.find(name), target)

    @classmethod
    def bundled(cls, target: Target) -> Self | None:
        """The drafter that ships with Eyrie, if it was trained for this target."""
        checkpoint = Checkpoint("bundled", BUNDLED)
        verifier = _read_config(checkpoint).speculators_config.verifier
        is_for_target = target.checkpoint.name.lower() == str(verifier.name_or_path).lower()
        return cls._read(checkpoint, target) if is_for_target else None

    @classmethod
    def _read(cls, checkpoint: Checkpoint, target: Target) -> Self:
        config = _read_config(checkpoint)
        try:
            spec = config.describe(target.spec)
            _check_dimensions(spec, target.spec)
            checkpoint.fetch_weights()
            _check_tensors(checkpoint.tensors(), spec)
        except CheckpointError as error:
            raise CheckpointError(
                f"the drafter {checkpoint.name} does not fit {target.checkpoint.name}: {error}"
            ) from None
        length = config.speculators_config.proposal_methods[0].speculative_tokens
        return cls(checkpoint, target, spec, length)

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def boundaries(self) -> tuple[int, ...]:
        return self.spec.boundaries

    @property
    def kv_width(self) -> int:
        return self.spec.decoder.kv_width * self.spec.decoder.num_layers

    def load(self, placement: Placement, num_pages: int, page_size: int) -> Eagle3Drafter:
        return Eagle3Drafter(self.weights(placement), self.spec, num_pages, page_size)

    def weights(self, placement: Placement) -> Weights:
        """Its own tensors, and the target's for those that it leaves out."""
        own, names = self.checkpoint.tensors(), self.target.spec.names
        theirs = self.target.checkpoint.tensors()
        borrowed: dict[str, Tensor] = {}
        if "d2t" not in own:
            borrowed["d2t"] = torch.zeros(self.spec.draft_vocab_size, dtype=torch.int64)
        if "embed_tokens.weight" not in own:
            borrowed["embed_tokens.weight"] = theirs[f"{names.embeddings}.weight"]
        if "lm_head.weight" not in own:
            head = theirs[f"{names.head}.weight"]
            borrowed["lm_head.weight"] = head[_target_ids(own["d2t"])] if "d2t" in own else head
        return Weights(ChainMap(borrowed, own), placement)  # type: ignore[arg-type]


def _read_config(checkpoint: Checkpoint) -> Eagle3Config:
    raw = checkpoint.read_json()
    if (kind := raw.get("speculators_model_type")) != "eagle3":
        raise CheckpointError(
            f"the drafter {checkpoint.name} is not an Eagle-3 checkpoint in the speculators "
            f"format: its speculators_model_type is {kind!r}, not 'eagle3'"
        )
    try:
        return Eagle3Config.model_validate(raw)
    except ValidationError as error:
        fault = error.errors()[0]
        raise CheckpointError(
            f"config.json of the drafter {checkpoint.name}: {fault['loc'][0]}: {fault['msg']}"
        ) from None


def _describe_decoder(raw: dict[str, Any]) -> DecoderSpec:
    from transformers import LlamaConfig

    if (kind := raw.get("model_type", "llama")) != "llama":
        raise CheckpointError(f"its layers are of type {kind!r}; only 'llama' is supported")
    try:
        spec = llama.describe(LlamaConfig.from_dict(dict(raw)))
    except Exception as error:  # transformers validates with errors of many kinds
        raise CheckpointError(f"transformer_layer_config: {first_line(error)}") from None
    kinds = set(raw.get("layer_types") or ())
    if len(kinds) > 1:
        raise CheckpointError("it mixes sliding and full attention, which is not supported")
    window = raw.get("sliding_window") if kinds == {"sliding_attention"} else None
    return replace(spec, sliding_window=window)


def _check_dimensions(spec: Eagle3Spec, target: DecoderSpec) -> None:
    if spec.target_width != target.width:
        raise CheckpointError(
            f"it reads hidden states of width {spec.target_width}, the target's are {target.width}"
        )
    if spec.decoder.vocab_size != target.vocab_size:
        raise CheckpointError(
            f"its vocabulary has {spec.decoder.vocab_size} tokens, the target's {target.vocab_size}"
        )
    valid = set(spec.boundaries) & set(range(target.num_layers + 1))
    if len(valid) != len(spec.boundaries):
        raise CheckpointError(
            f"it taps layers {list(spec.boundaries)}, "
            f"which must be distinct and within the target's {target.num_layers}"
        )


def _check_tensors(tensors: TensorFiles, spec: Eagle3Spec) -> None:
    width, vocab_size = spec.decoder.width, spec.decoder.vocab_size
    if "mask_hidden" in tensors:
        raise CheckpointError("it is a parallel drafter (P-EAGLE), which is not supported")
    if "d2t" in tensors:
        ids = _target_ids(tensors["d2t"])
        if len(ids) != spec.draft_vocab_size or ids.min() < 0 or ids.max() >= vocab_size:
            raise CheckpointError(
                f"its d2t does not map {spec.draft_vocab_size} tokens into {vocab_size}"
            )
    elif spec.draft_vocab_size != vocab_size:
        raise CheckpointError(
            f"it drafts {spec.draft_vocab_size} of {vocab_size} tokens, but has no d2t to say which"
        )
    for name in ("embed_tokens.weight", "lm_head.weight"):
        if name not in tensors and width != spec.target_width:
            raise CheckpointError(
                f"it has no {name}, and at width {width} cannot borrow one of {spec.target_width}"
            )
    borrowed = {
        "embed_tokens.weight": torch.empty(vocab_size, width, device="meta"),
        "lm_head.weight": torch.empty(spec.draft_vocab_size, width, device="meta"),
    }
    outline = Weights(borrowed | tensors.outline(), NOWHERE)
    outline.stored("embed_tokens.weight", vocab_size, width)
    Eagle3Network(outline, spec)


def _target_ids(d2t: Tensor) -> Tensor:
    """d2t holds offsets: draft token j is target token j + d2t[j]."""
    return d2t + torch.arange(len(d2t))
