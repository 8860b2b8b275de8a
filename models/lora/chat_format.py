"""Tells whether an adapter was trained with a chat template or an end token of its own."""

from collections.abc import Iterator

from eyrie.models.loading.checkpoint import Checkpoint

_JINJA_FILE = "chat_template.jinja"
_TOKENIZER_FILE = "tokenizer_config.json"
_JSON_FILES = ("chat_template.json", "processor_config.json", _TOKENIZER_FILE)


def find_own_template(adapter: Checkpoint, base: Checkpoint) -> str | None:
    """A trainer saves the tokenizer or the processor, so it may have copied any of the base's."""
    template = next(_list_templates(adapter), None)
    if template is None or template.strip() in map(str.strip, _list_templates(base)):
        return None
    return template


def find_own_eos(adapter: Checkpoint, base: Checkpoint) -> str | None:
    """A pretrained model that is tuned to chat learns to end its turns with another token."""
    token = _read_eos(adapter)
    return None if token == _read_eos(base) else token


def _read_eos(checkpoint: Checkpoint) -> str | None:
    if not checkpoint.has(_TOKENIZER_FILE):
        return None
    token = checkpoint.read_json(_TOKENIZER_FILE).get("eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _list_templates(checkpoint: Checkpoint) -> Iterator[str]:
    if checkpoint.has(_JINJA_FILE):
        yield (checkpoint.folder / _JINJA_FILE).read_text("utf-8-sig", errors="replace")
    for filename in filter(checkpoint.has, _JSON_FILES):
        if isinstance(template := checkpoint.read_json(filename).get("chat_template"), str):
            yield template
