"""Tells whether an adapter was trained with a chat template or with tokens of its own."""

from collections.abc import Iterator

import msgspec

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, Checkpoint
from eyrie.models.loading.configs import uses_tekken

_JINJA_FILE = "chat_template.jinja"
_JSON_FILES = ("chat_template.json", "processor_config.json", TOKENIZER_CONFIG_FILE)


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    """The decoder skips the vocabulary, which would take most of a second for each adapter."""

    added_tokens: list[_AddedToken] = []


def find_own_template(adapter: Checkpoint, base: Checkpoint) -> str | None:
    """A trainer saves the tokenizer or the processor, so it may have copied any of the base's."""
    template = next(_list_templates(adapter), None)
    if template is None or template.strip() in map(str.strip, _list_templates(base)):
        return None
    return template


def find_own_eos(adapter: Checkpoint, base: Checkpoint) -> str | None:
    """A pretrained model that is tuned to chat learns to end its turns with another token."""
    token = _read_special_token(adapter, "eos_token")
    return None if token == _read_special_token(base, "eos_token") else token


def find_own_tokens(adapter: Checkpoint, base: Checkpoint) -> tuple[str, ...]:
    """Tokens that were renamed, or added in the spare rows of the base model's embeddings."""
    if not adapter.has(TOKENIZER_FILE) or not base.has(TOKENIZER_FILE) or uses_tekken(base):
        return ()
    own = _read_added_tokens(adapter).items() - _read_added_tokens(base).items()
    padding = _read_special_token(adapter, "pad_token")  # it is often added, and in no prompt
    is_only_padding = padding != _read_special_token(adapter, "eos_token")
    return tuple(sorted(token for token, _ in own if not (token == padding and is_only_padding)))


def _read_added_tokens(checkpoint: Checkpoint) -> dict[str, int]:
    """Each one's id. transformers takes them from both files."""
    tokens: dict[str, int] = {}
    try:
        if checkpoint.has(TOKENIZER_FILE):
            text = (checkpoint.folder / TOKENIZER_FILE).read_text("utf-8-sig")
            added = msgspec.json.decode(text, type=_TokenizerFile).added_tokens
            tokens |= {token.content: token.id for token in added}
        if checkpoint.has(TOKENIZER_CONFIG_FILE):
            by_id = checkpoint.read_json(TOKENIZER_CONFIG_FILE).get("added_tokens_decoder") or {}
            tokens |= {token["content"]: int(token_id) for token_id, token in by_id.items()}
    except (ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError) as error:
        raise CheckpointError(f"the tokenizer of {checkpoint.name} is damaged: {error}") from None
    return tokens


def _read_special_token(checkpoint: Checkpoint, name: str) -> str | None:
    if not checkpoint.has(TOKENIZER_CONFIG_FILE):
        return None
    token = checkpoint.read_json(TOKENIZER_CONFIG_FILE).get(name)
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _list_templates(checkpoint: Checkpoint) -> Iterator[str]:
    if checkpoint.has(_JINJA_FILE):
        yield (checkpoint.folder / _JINJA_FILE).read_text("utf-8-sig", errors="replace")
    for filename in filter(checkpoint.has, _JSON_FILES):
        if isinstance(template := checkpoint.read_json(filename).get("chat_template"), str):
            yield template
