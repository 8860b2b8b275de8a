"""Refuses or truncates a prompt that is far too long, without tokenising all of it."""

from functools import cache

from tokenizers import Encoding, Tokenizer

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.special_tokens import MARK_CHARACTERS
from eyrie.deploy.chat.truncation import Truncation

_PIECE_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 32  # more than a cut adds, even one through a special token
_MAX_TOKENS_PER_CHARACTER = 4
_AMPLE_CHARACTERS_PER_TOKEN = 8


def context_exceeded(max_tokens: int, about_prompt: str) -> RequestError:
    """Clients recognise this refusal by its first words, which are OpenAI's."""
    return RequestError(
        f"This model's maximum context length is {max_tokens} tokens, "
        f"and the prompt {about_prompt}",
        code="context_length_exceeded",
    )


class LengthLimit:
    """Lets through every prompt that fits, and ordinary ones of up to twice the context."""

    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        longest = max(map(len, tokenizer.get_vocab()), default=1)
        # The escaper's mark takes no token, and may follow a token of one character.
        self.max_characters = max_tokens * max(longest, 1 + MARK_CHARACTERS)

    def encode(
        self,
        tokenizer: Tokenizer,
        text: str,
        add_special_tokens: bool,
        truncation: Truncation | None = None,
        dropped_id: int | None = None,
    ) -> list[int]:
        if truncation:
            text = _trim(tokenizer, text, truncation, dropped_id)
        if len(text) > self.max_characters or (
            not truncation and self._is_hopeless(tokenizer, text)
        ):
            raise self.refusal()
        token_ids = _encode_without(tokenizer, text, add_special_tokens, dropped_id)
        return token_ids[truncation.keep(truncation.max_tokens)] if truncation else token_ids

    def refusal(self) -> RequestError:
        return context_exceeded(self.max_tokens, "is far longer; shorten it")

    def _is_hopeless(self, tokenizer: Tokenizer, text: str) -> bool:
        """Encoding takes a hundred times a text's size in memory, so this counts in chunks."""
        tolerated = 2 * self.max_tokens
        if len(text) <= max(_PIECE_CHARACTERS, tolerated // _MAX_TOKENS_PER_CHARACTER):
            return False
        is_bulky = len(text) > tolerated * _AMPLE_CHARACTERS_PER_TOKEN
        # Repetitive text makes the longest tokens, and so needs the most chunks. Its counts are
        # cached.
        count = cache(lambda chunk: len(_encode(tokenizer, chunk, add_special_tokens=False)))
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            stop = min(start + _PIECE_CHARACTERS, len(text))
            at_least += count(text[start:stop]) - _TOKENS_PER_CUT
            expected = at_least * len(text) / stop
            if at_least > self.max_tokens and (is_bulky or expected > tolerated):
                return True
        return False


def _trim(tokenizer: Tokenizer, text: str, truncation: Truncation, dropped_id: int | None) -> str:
    """A part of the text that has all the tokens that stay, and at most a chunk more."""
    at_least = 0
    for length in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
        start = len(text) - length if truncation.side == "left" else length - _PIECE_CHARACTERS
        chunk = text[start : start + _PIECE_CHARACTERS]
        at_least += len(_encode_without(tokenizer, chunk, False, dropped_id)) - _TOKENS_PER_CUT
        if at_least > truncation.max_tokens:
            return text[truncation.keep(length)]
    return text


def _encode_without(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, dropped_id: int | None
) -> list[int]:
    return [each for each in _encode(tokenizer, text, add_special_tokens).ids if each != dropped_id]


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Encoding:
    # The batch form releases the GIL, so other streams go on meanwhile.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return encoding
