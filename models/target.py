"""Recognises the model to serve from its configuration files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from eyrie.models.checkpoint import Checkpoint
from eyrie.models.decoder import DecoderSlice
from eyrie.models.errors import CheckpointError, first_line
from eyrie.models.families import idefics3, llama
from eyrie.models.multimodal import MultimodalModel
from eyrie.models.placement import NOWHERE
from eyrie.models.spec import DecoderSpec
from eyrie.models.weights import Weights


class Family(NamedTuple):
    describe: Callable[[Any], DecoderSpec]  # from the family's transformers config
    vision: type[MultimodalModel] | None = None


FAMILIES = {
    "idefics3": Family(idefics3.describe, idefics3.Idefics3),
    "llama": Family(llama.describe),
}


@dataclass(frozen=True)
class Target:
    checkpoint: Checkpoint
    architecture: str
    spec: DecoderSpec
    vision: type[MultimodalModel] | None
    eos_token_ids: frozenset[int]

    @classmethod
    def find(cls, name: str) -> Self:
        checkpoint = Checkpoint.find(name)
        raw = checkpoint.read_json()
        family = _recognise(name, raw)

        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
            spec, eos_ids = family.describe(config), _eos_ids(checkpoint, config)
        except Exception as error:  # transformers validates with errors of many kinds
            raise CheckpointError(f"cannot serve {name}: {first_line(error)}") from None
        architecture = (raw.get("architectures") or [raw["model_type"]])[0]
        return cls(checkpoint, architecture, spec, family.vision, eos_ids)

    def fetch_weights(self) -> None:
        """Download them if need be, and check their names and shapes against the configuration."""
        self.checkpoint.fetch_weights()
        outline = Weights(self.checkpoint.tensors().outline(), NOWHERE)
        try:
            DecoderSlice(outline, self.spec, range(self.spec.num_layers), num_pages=1, page_size=1)
            if self.vision:
                self.vision(self.checkpoint, self.spec, {}).load_encoder(outline)
        except CheckpointError as error:
            raise CheckpointError(f"cannot serve {self.checkpoint.name}: {error}") from None


def _recognise(name: str, raw: dict[str, Any]) -> Family:
    if "speculators_model_type" in raw:
        raise CheckpointError(f"{name} is a drafter; name its target, and pass this as --drafter")
    model_type = str(raw.get("model_type"))
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"{name} has the unsupported architecture {model_type!r}; "
            f"supported: {', '.join(FAMILIES)}"
        )
    for section in (raw, raw.get("text_config")):
        if not isinstance(section, dict):
            continue
        if scheme := section.get("quantization_config") or section.get("quantization"):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
            raise CheckpointError(
                f"{name} is quantised ({method or 'method not stated'}), which is not supported; "
                "use a float32, bfloat16 or float16 checkpoint"
            )
    return FAMILIES[model_type]


def _eos_ids(checkpoint: Checkpoint, config: Any) -> frozenset[int]:
    """The tokens at which transformers' `generate` would stop."""
    ids = None
    if (checkpoint.folder / "generation_config.json").exists():
        ids = checkpoint.read_json("generation_config.json").get("eos_token_id")
    if ids is None:
        ids = config.get_text_config().eos_token_id
    ids = ids if isinstance(ids, list) else [] if ids is None else [ids]
    if not all(isinstance(token_id, int) for token_id in ids):
        raise CheckpointError(f"eos_token_id is {ids}, not token ids")
    return frozenset(ids)
