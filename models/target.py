"""Recognises the model to serve from its configuration files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor

from eyrie.models.backends.interface import Backend
from eyrie.models.backends.select import META
from eyrie.models.decoder import DecoderSlice
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import AdapterError, CheckpointError, first_line
from eyrie.models.families import (
    gemma4,
    idefics3,
    inkling,
    llama,
    llama4,
    mistral,
    mistral4,
    pixtral,
    qwen2,
    qwen2_5_vl,
    qwen3,
    qwen3_5,
    qwen3_vl,
    smolvlm,
)
from eyrie.models.footprint import Footprint, measure_footprint
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.configs import load_config
from eyrie.models.loading.downloads import check_disk, download
from eyrie.models.loading.hub import HubFile
from eyrie.models.loading.linear_method import LinearMethod
from eyrie.models.loading.tensor_files import TensorFiles
from eyrie.models.loading.weights import Weights
from eyrie.models.lora.adapter import Adapter
from eyrie.models.lora.loader import AdapterLoader
from eyrie.models.lora.weights import AdaptedWeights
from eyrie.models.multimodal import MultimodalModel
from eyrie.models.quantization.config import QuantizationConfig
from eyrie.models.quantization.matrix import to_dense
from eyrie.models.sharding import UNSHARDED, Sharding
from eyrie.models.spec import DecoderSpec

_DRAFTER_KEYS = {
    "speculators_model_type",
    "draft_vocab_size",
    "dflash_config",
    "backbone_hidden_size",
}
_IS_A_DRAFTER = "it is a drafter; name its target, and pass this as --drafter"


class Family(NamedTuple):
    describe: Callable[[Any], DecoderSpec]  # from the family's transformers config
    vision: type[MultimodalModel] | None = None
    end_of_turn: str | None = None  # a token that ends a reply, whether or not a config says so


FAMILIES = {
    "gemma4": Family(gemma4.describe, gemma4.Gemma4, gemma4.END_OF_TURN),
    "gemma4_text": Family(gemma4.describe_text, end_of_turn=gemma4.END_OF_TURN),
    "idefics3": Family(idefics3.describe, idefics3.Idefics3),
    "inkling_mm_model": Family(inkling.describe, inkling.Inkling),
    "inkling_text": Family(inkling.describe_text),
    "llama": Family(llama.describe),
    "llama4": Family(llama4.describe, llama4.Llama4),
    "llama4_text": Family(llama4.describe_text),
    "llava": Family(pixtral.describe, pixtral.Pixtral),
    "ministral": Family(mistral.describe_alternating),
    "ministral3": Family(mistral.describe),
    "mistral": Family(mistral.describe),
    "mistral3": Family(pixtral.describe, pixtral.Mistral3),
    "mistral4": Family(mistral4.describe),
    "qwen2": Family(qwen2.describe),
    "qwen2_5_vl": Family(qwen2_5_vl.describe, qwen2_5_vl.QwenVL),
    "qwen3": Family(qwen3.describe),
    "qwen3_5": Family(qwen3_5.describe, qwen3_5.Qwen3_5, qwen3_5.END_OF_TURN),
    "qwen3_5_moe": Family(qwen3_5.describe_moe, qwen3_5.Qwen3_5, qwen3_5.END_OF_TURN),
    "qwen3_5_moe_text": Family(qwen3_5.describe_moe, end_of_turn=qwen3_5.END_OF_TURN),
    "qwen3_5_text": Family(qwen3_5.describe, end_of_turn=qwen3_5.END_OF_TURN),
    "qwen3_moe": Family(qwen3.describe_moe),
    "qwen3_vl": Family(qwen3_vl.describe, qwen3_vl.Qwen3VL),
    "qwen3_vl_moe": Family(qwen3_vl.describe_moe, qwen3_vl.Qwen3VL),
    "smolvlm": Family(idefics3.describe, smolvlm.SmolVLM),
}


@dataclass(frozen=True)
class Target:
    checkpoint: Checkpoint
    architecture: str
    spec: DecoderSpec
    vision: type[MultimodalModel] | None
    eos_token_ids: frozenset[int]
    quantization: QuantizationConfig | None
    adapters: tuple[Adapter, ...] = ()  # their ids count from 1

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        raw = checkpoint.read_config()
        try:
            _refuse_unknown(raw)
            quantization = checkpoint.quantization(raw)
            config = load_config(checkpoint)
            # This type may be more exact than the one in the file.
            family = FAMILIES[config.model_type]
            spec, eos_ids = family.describe(config), _eos_ids(checkpoint, config)
            eos_ids |= _added_token_ids(checkpoint, family.end_of_turn)
        except Exception as error:  # transformers validates with errors of many kinds
            raise CheckpointError(f"cannot serve {checkpoint.name}: {first_line(error)}") from None
        architecture = (raw.get("architectures") or [raw["model_type"]])[0]
        vision = family.vision if family.vision and family.vision.has_tower(raw) else None
        return cls(checkpoint, architecture, spec, vision, eos_ids, quantization)

    @property
    def adapter_notice(self) -> str | None:
        """A warning for users who may take the base weights for their fine-tune."""
        if not self.checkpoint.has_adapter:
            return None
        return (
            f"The adapter in {self.checkpoint.name} is not applied, so answers come from the "
            "weights beside it, which may have it merged in. If they do not, serve its base model "
            f"with --lora-modules NAME={self.checkpoint.name}"
        )

    @property
    def whole_image_tokens(self) -> int:
        """The most tokens of an image if they see each other both ways, and otherwise 0."""
        is_bidirectional = any(cache.is_bidirectional for cache in self.spec.caches)
        return self.vision.max_bidirectional_tokens if self.vision and is_bidirectional else 0

    def tensors(self) -> TensorFiles:
        names = self.spec.names
        tensors = self.checkpoint.tensors(names.renames)
        if names.is_tied:
            tensors.tie(f"{names.embeddings}.weight", f"{names.head}.weight")
        if names.zero_centred:
            tensors.add_one(names.zero_centred)
        return tensors

    def weights(self, backend: Backend, sharding: Sharding = UNSHARDED) -> Weights:
        stored = self.tensors(), backend, LinearMethod(self.quantization)
        if not self.adapters:
            return Weights(*stored, sharding=sharding)
        loaders = list(map(AdapterLoader, self.adapters))
        return AdaptedWeights(*stored, sharding=sharding, adapters=loaders)

    def with_adapters(self, adapters: Sequence[Adapter]) -> Self:
        """It builds the whole model with no data, to see that every module of theirs is applied."""
        adapted = replace(self, adapters=tuple(adapters))
        weights = adapted.weights(META)
        assert isinstance(weights, AdaptedWeights)
        self._measure(weights, [range(self.spec.num_layers), None], META.device_config)
        for loader in weights.adapters:
            loader.check_all_applied()
        return adapted

    def eos_token_ids_of(self, adapter: Adapter) -> frozenset[int]:
        return self.eos_token_ids | _added_token_ids(self.checkpoint, adapter.eos_token)

    def read_head(self, token_ids: Tensor | None = None) -> Tensor:
        """The LM head's rows for these tokens, or for all, for a drafter to use."""
        spec, weights = self.spec, self.weights(META)
        module = weights.under(spec.names.head)
        head = weights.linear_method.load(module, spec.hidden_size, spec.vocab_size).matrix
        return to_dense(head if token_ids is None else head[token_ids])

    def footprints(
        self,
        parts: Sequence[range | None],
        device_config: DeviceConfig,
        sharding: Sharding = UNSHARDED,
    ) -> list[Footprint]:
        """The footprint of a stage's shard with each range of layers, or for None, of the encoder.

        This checks the tensors' names and shapes against the config, and downloads none of them.
        """
        return self._measure(self.weights(META), parts, device_config, sharding)

    def _measure(
        self,
        weights: Weights,
        parts: Sequence[range | None],
        device_config: DeviceConfig,
        sharding: Sharding = UNSHARDED,
    ) -> list[Footprint]:
        def load(layers: range | None, backend: Backend) -> None:
            own = replace(weights, backend=backend)
            if layers is not None:
                DecoderSlice(replace(own, sharding=sharding), self.spec, layers, 1, page_size=1)
            elif self.vision:
                self.vision(self.checkpoint, self.spec, {}).load_encoder(own)

        try:
            if "fc.weight" in weights:
                raise CheckpointError(_IS_A_DRAFTER)
            return [self.footprint_of(partial(load, part), device_config) for part in parts]
        except AdapterError:
            raise
        except ValueError as error:  # our own errors, and those of transformers' constructors
            reason = first_line(error)
            raise CheckpointError(f"cannot serve {self.checkpoint.name}: {reason}") from None

    def footprint_of(
        self, load: Callable[[Backend], object], device_config: DeviceConfig
    ) -> Footprint:
        """The footprint of a part of this model, or of a drafter for it."""
        tables = self.spec.names.embeddings, self.spec.names.per_layer_embeddings
        return measure_footprint(load, device_config, [f"{name}.weight" for name in tables])

    def weight_files(self) -> set[HubFile]:
        """The files on the hub that the whole model reads. Its tensors are checked on the way."""
        footprints = self.footprints([range(self.spec.num_layers), None], META.device_config)
        return {file for footprint in footprints for file in footprint.files}

    def fetch_weights(self) -> None:
        check_disk(files := self.weight_files())
        download(files)


def _refuse_unknown(raw: dict[str, Any]) -> None:
    if raw.keys() & _DRAFTER_KEYS:
        raise CheckpointError(_IS_A_DRAFTER)
    if (model_type := str(raw.get("model_type"))) not in FAMILIES:
        raise CheckpointError(
            f"it has the unsupported architecture {model_type!r}; supported: {', '.join(FAMILIES)}"
        )


def _added_token_ids(checkpoint: Checkpoint, token: str | None) -> set[int]:
    if not token or not checkpoint.has("tokenizer.json"):
        return set()
    added = checkpoint.read_json("tokenizer.json").get("added_tokens", ())
    return {each["id"] for each in added if each["content"] == token}


def _eos_ids(checkpoint: Checkpoint, config: Any) -> frozenset[int]:
    """The tokens at which transformers' `generate` would stop."""
    ids = None
    if checkpoint.has("generation_config.json"):
        ids = checkpoint.read_json("generation_config.json").get("eos_token_id")
    for section in (config, config.get_text_config()):
        ids = getattr(section, "eos_token_id", None) if ids is None else ids
    ids = ids if isinstance(ids, list) else [] if ids is None else [ids]
    if not all(isinstance(token_id, int) for token_id in ids):
        raise CheckpointError(f"eos_token_id is {ids}, not token ids")
    return frozenset(ids)
