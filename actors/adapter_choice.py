"""Finds the adapters that the settings name. MODEL itself may be one."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from eyrie.actors.drafter_choice import find_target
from eyrie.cluster.errors import SettingsError
from eyrie.cluster.settings import Settings
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.lora.adapter import Adapter
from eyrie.models.lora.base_model import find_base
from eyrie.models.lora.config import CONFIG_FILE, LoraConfig
from eyrie.models.target import Target


def find_base_target(model: Checkpoint) -> tuple[Target, Checkpoint | None]:
    """As `find_target`, but of an adapter it gives the base model."""
    if not model.is_adapter:
        return find_target(model)
    with _naming(model.name):
        config = LoraConfig.parse(model.read_json(CONFIG_FILE))
    try:
        return find_target(find_base(config, model.folder))
    except (CheckpointError, OSError) as error:
        raise CheckpointError(
            f"{model.name} is an adapter whose base model is not usable: {error}. Name a copy of "
            f"that model as MODEL, and pass this as --lora-modules NAME={model.name}"
        ) from None


def add_adapters(settings: Settings, model: Checkpoint, target: Target) -> Target:
    """The error lists every adapter whose files are refused."""
    encoder_modules = target.vision.encoder_modules if target.vision else ()
    base = target.checkpoint, target.spec.names, encoder_modules
    adapters, faults = [], []
    server_tokens: Collection[str] = ()
    if model.is_adapter:
        with _naming(model.name):
            adapters.append(own := Adapter.read(None, model, *base))
        if server_tokens := own.own_tokens:
            target = replace(target, checkpoint=replace(target.checkpoint, tokenizer_source=model))
    for module in settings.lora_modules:
        try:
            with _naming(module.name):
                adapters.append(Adapter.read(module.name, Checkpoint.find(module.path), *base))
                _check_tokens(adapters[-1], server_tokens)
        except CheckpointError as error:
            faults.append(str(error))
    if faults:
        raise SettingsError("\n".join(faults))
    return target.with_adapters(adapters) if adapters else target


def _check_tokens(adapter: Adapter, server_tokens: Collection[str]) -> None:
    """A server's models share one tokenizer, since its grammars are compiled for it."""
    if differing := set(adapter.own_tokens).symmetric_difference(server_tokens):
        raise CheckpointError(
            f"its tokenizer differs from the server's in the token {min(differing)!r}; "
            "serve it as MODEL"
        )


@contextmanager
def _naming(adapter: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"cannot serve the adapter {adapter}: {error}") from None
