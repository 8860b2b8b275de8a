"""Reads tekken.json, which ranks byte strings as tiktoken does, as a tokenizer of transformers."""

from pathlib import Path

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from eyrie.models.errors import CheckpointError

_VERSIONS = {f"v{number}": number for number in (3, 7, 11, 13, 15)}
# Up to v7, a file need not list its special tokens.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


class _Config(msgspec.Struct):
    version: str
    pattern: str
    default_vocab_size: int  # with the special tokens, which come first
    default_num_special_tokens: int


class _Token(msgspec.Struct, gc=False):
    token_bytes: bytes


class _SpecialToken(msgspec.Struct):
    rank: int
    token_str: str


class _Images(msgspec.Struct):
    max_image_size: int


class Choice(msgspec.Struct):
    """The values that a request may give one of the model's settings."""

    values: list[str] = []
    default: str | None = None


class _Settings(msgspec.Struct):
    reasoning_effort: Choice | None = None


class _File(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None
    image: _Images | None = None
    multimodal: _Images | None = None  # the name of `image` in early files
    model_settings_builder: _Settings | None = None


class TekkenTokenizer(TokenizersBackend):
    """It has no chat template. Its `version` says how conversations are written."""

    def __init__(self, path: Path) -> None:
        try:
            file = msgspec.json.decode(path.read_bytes(), type=_File)
        except (OSError, msgspec.DecodeError) as error:
            raise CheckpointError(f"{path.name} is unreadable: {error}") from None
        if (version := file.config.version) not in _VERSIONS:
            supported = ", ".join(_VERSIONS)
            raise CheckpointError(f"{path.name} has version {version!r}; supported: {supported}")
        super().__init__(  # type: ignore[no-untyped-call]
            tokenizer_object=_build(file), bos_token="<s>", eos_token="</s>"
        )
        images, settings = file.image or file.multimodal, file.model_settings_builder
        self.version = _VERSIONS[version]
        self.max_image_size = images.max_image_size if images else None
        self.reasoning_effort = settings.reasoning_effort if settings else None


def _build(file: _File) -> Tokenizer:
    config, special_tokens = file.config, _special_tokens(file)
    alphabet = bytes_to_unicode()
    kept = file.vocab[: config.default_vocab_size - len(special_tokens)]
    words = [token.token_bytes.decode("latin-1").translate(alphabet) for token in kept]
    ids = {word: at for at, word in enumerate([*special_tokens, *words])}

    tokenizer = Tokenizer(models.BPE(ids, _merges(words), ignore_merges=True))
    split = pre_tokenizers.Split(Regex(config.pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", ids["<s>"])]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in special_tokens])
    return tokenizer


def _special_tokens(file: _File) -> list[str]:
    listed = {token.rank: token.token_str for token in file.special_tokens or ()}
    named = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS))
    ranks = range(file.config.default_num_special_tokens)
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in ranks]


def _merges(words: list[str]) -> list[tuple[str, str]]:
    """tiktoken joins any two tokens that spell a third, and the lowest rank first."""
    known = set(words)
    return [
        (word[:cut], word[cut:])
        for word in words
        for cut in range(1, len(word))
        if word[:cut] in known and word[cut:] in known
    ]
