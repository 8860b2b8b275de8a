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

        own = next((each.chat_template for each in adapters if each.name is None), None)
        self.chat_template = settings.chat_template or own
        self.notices = [text for each in adapters for text in self._warn_of(each)]

    def find(self, name: str | None) -> ServedModel:
        if model := self.default if name is None else self._by_name.get(name):
            return model
        served = " or ".join(map(repr, self.names))
        message = f"the model {str(name)[:200]!r} is not served here; {served} is"
        raise RequestError(message, 404, "model", "model_not_found")

    def _warn_of(self, adapter: Adapter) -> Iterator[str]:
        subject = f"The adapter {adapter.label!r}"
        if not adapter.modules:
            yield f"{subject} is untrained: every B is zero, so it answers as its base does"
        if adapter.name and adapter.chat_template not in (None, self.chat_template):
            yield (
                f"{subject} has a chat template of its own, which is not used; serve it as MODEL, "
                "or set the template of all the server's models with --chat-template"
            )
        if adapter.name and adapter.eos_token:
            yield (
                f"{subject} ends its turns with {adapter.eos_token!r}, unlike its base; serve it "
                "as MODEL, or give that token in each request's stop_token_ids"
            )
