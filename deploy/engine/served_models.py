"""The models that a request may name: the server's own, and its LoRA adapters."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.engine_messages import LoraRequest, PromptImage
from eyrie.cluster.errors import RequestError, StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.chat.prompt_encoder import PromptEncoder
from eyrie.deploy.parsers.output_format import OutputFormat
from eyrie.models.errors import first_line
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.configs import load_tokenizer, uses_tekken
from eyrie.models.lora.adapter import Adapter
from eyrie.models.multimodal import MultimodalModel

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class ServedModel(NamedTuple):
    name: str  # in replies
    prompts: PromptEncoder
    output_format: OutputFormat
    eos_token_ids: frozenset[int]
    vision: MultimodalModel | None
    lora: LoraRequest | None = None
    adapts_encoder: bool = False

    def own_images(self, images: Sequence[PromptImage]) -> Sequence[PromptImage]:
        """Unless the encoder is adapted, an image's embeddings are shared with the base model."""
        if not (self.lora and self.adapts_encoder):
            return images
        lora_id, digest = self.lora
        return [
            replace(image, digest=hashlib.sha256(image.digest + digest).digest(), lora_id=lora_id)
            for image in images
        ]


class ServedModels:
    """Each adapter has the chat template, end token and image settings that it was trained with.

    If MODEL is an adapter, the server's own names mean that adapter, and not its base.
    """

    def __init__(self, settings: Settings, plan: PipelinePlan) -> None:
        target, vision = plan.target, plan.vision_model()
        tokenizer, processor = _load_tokenizer(target.checkpoint, vision)

        @cache
        def chat_format(template: str | None) -> tuple[PromptEncoder, OutputFormat]:
            prompts = PromptEncoder(
                tokenizer,
                processor,
                plan.max_model_len,
                template,
                target.spec.bos_token_id,
                settings.default_chat_template_kwargs,
            )
            return prompts, OutputFormat(prompts.tokenizer, prompts.chat_template, settings)

        def adapted(lora_id: int, adapter: Adapter) -> ServedModel:
            return ServedModel(
                adapter.name or settings.api_name,
                *chat_format(settings.chat_template or adapter.chat_template),
                target.eos_token_ids_of(adapter),
                vision and vision.with_defaults(adapter.image_settings),
                LoraRequest(lora_id, adapter.digest),
                adapts_encoder=adapter.num_in_encoder > 0,
            )

        self.all = [adapted(*each) for each in enumerate(target.adapters, 1)]
        if all(adapter.name for adapter in target.adapters):
            own_format = chat_format(settings.chat_template)
            self.all.insert(
                0, ServedModel(settings.api_name, *own_format, target.eos_token_ids, vision)
            )
        self.default, *others = self.all
        self._by_name = dict.fromkeys(settings.api_names, self.default)
        self._by_name |= {model.name: model for model in others}
        self.names = list(self._by_name)

    def find(self, name: str | None) -> ServedModel:
        if model := self.default if name is None else self._by_name.get(name):
            return model
        served = " or ".join(map(repr, self.names))
        message = f"the model {str(name)[:200]!r} is not served here; {served} is"
        raise RequestError(message, 404, "model", "model_not_found")


def _load_tokenizer(checkpoint: Checkpoint, vision: MultimodalModel | None) -> tuple[Any, Any]:
    """transformers' tokenizer, and its processor if the model takes images."""
    if vision and not (uses_tekken(checkpoint) or any(map(checkpoint.has, _PROCESSOR_FILES))):
        raise StartupError(
            f"{checkpoint.name} has no {' or '.join(_PROCESSOR_FILES)}, nor tekken.json; "
            "use a copy of the model that is wholly in transformers' format"
        )
    try:
        if vision:
            return vision.processor.tokenizer, vision.processor
        return load_tokenizer(checkpoint), None
    except Exception as error:  # transformers validates with errors of many kinds
        raise StartupError(
            f"cannot load the tokenizer or processor of {checkpoint.name}: {first_line(error)}"
        ) from None
