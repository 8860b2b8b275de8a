"""The models that a request may name: the server's own, and its LoRA adapters."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from eyrie.cluster.engine_messages import LoraRequest, PromptImage
from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.models.lora.adapter import Adapter


class ServedModel(NamedTuple):
    name: str  # in replies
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
    """If MODEL is an adapter, the server's own names mean that adapter, and not its base."""

    def __init__(self, settings: Settings, adapters: Sequence[Adapter]) -> None:
        models = {settings.api_name: ServedModel(settings.api_name)}
        for lora_id, adapter in enumerate(adapters, 1):
            name, lora = adapter.name or settings.api_name, LoraRequest(lora_id, adapter.digest)
            models[name] = ServedModel(name, lora, adapts_encoder=adapter.num_in_encoder > 0)
        self.default = models[settings.api_name]
        self._by_name = dict.fromkeys(settings.api_names, self.default) | models
        self.names = list(self._by_name)

        self._model_adapter = own = next((each for each in adapters if each.name is None), None)
        self.chat_template = settings.chat_template or (own.chat_template if own else None)
        self.notices = [text for each in adapters for text in self._warn_of(each, settings)]

    def find(self, name: str | None) -> ServedModel:
        if model := self.default if name is None else self._by_name.get(name):
            return model
        served = " or ".join(map(repr, self.names))
        message = f"the model {str(name)[:200]!r} is not served here; {served} is"
        raise RequestError(message, 404, "model", "model_not_found")

    def _warn_of(self, adapter: Adapter, settings: Settings) -> Iterator[str]:
        """All of a server's models share one chat template, tokenizer and image processor."""
        subject, model = f"The adapter {adapter.label!r}", self._model_adapter
        if not adapter.modules:
            yield f"{subject} is untrained: every B is zero, so it answers as its base does"
        if adapter is model:
            return
        if (adapter.chat_template or settings.chat_template) != self.chat_template:
            yield (
                f"{subject} has a chat template other than the server's; serve it as MODEL, "
                "or set the template of all the server's models with --chat-template"
            )
        if adapter.eos_token and adapter.eos_token != (model and model.eos_token):
            yield (
                f"{subject} ends its turns with {adapter.eos_token!r}, unlike its base; serve it "
                "as MODEL, or give that token in each request's stop_token_ids"
            )
        if differing := set(adapter.own_tokens) ^ set(model.own_tokens if model else ()):
            yield (
                f"{subject} has a tokenizer that differs from the server's in the token "
                f"{min(differing)!r}; serve it as MODEL"
            )
        in_use = model.image_settings if model else {}
        if adapter.image_settings != in_use and not settings.mm_processor_kwargs:
            yield (
                f"{subject} has image settings other than the server's; serve it as MODEL, "
                "or set those of all the server's models with --mm-processor-kwargs"
            )
