"""Keeps special tokens that users type from being tokenised as special tokens."""

import re
import secrets
import string
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from tokenizers import AddedToken, Tokenizer, normalizers

MARK_CHARACTERS = 16


class SpecialTokenEscaper:
    """Breaks typed special tokens with a secret mark, which its tokenizer later deletes.

    A tokenizer looks for special tokens first and normalises the rest after. With the mark deleted
    in that second step, the text is tokenised just as if those tokens did not exist.
    """

    def __init__(self, plain: Tokenizer) -> None:
        # Digits come through a template's filters unchanged, `tojson` and `capitalize` too.
        self.mark = "".join(secrets.choice(string.digits) for _ in range(MARK_CHARACTERS))
        special = [token for token in plain.get_added_tokens_decoder().values() if token.special]
        self.tokenizer: Tokenizer = Tokenizer.from_str(plain.to_str())
        self.tokenizer.add_special_tokens(
            [AddedToken(t.content, normalized=False) for t in special if t.normalized]
        )
        steps = [normalizers.Replace(self.mark, ""), *filter(None, [plain.normalizer])]
        self.tokenizer.normalizer = normalizers.Sequence(steps)

        # No token spans a boundary. It is a special token, whose id the caller leaves out. Some
        # SentencePiece tokenizers put a space after every special token, so for them it is only
        # deleted.
        self.boundary = self.mark * 2
        if not _adds_space_after_special_tokens(plain, special):
            self.tokenizer.add_special_tokens([AddedToken(self.boundary, normalized=False)])
        self.boundary_id: int | None = self.tokenizer.token_to_id(self.boundary)

        whole = sorted(token.content for token in special)
        self._whole = re.compile(_any_of(whole) if whole else "(?!)")
        self._beginnings = {token[:length] for token in whole for length in range(1, len(token))}
        self._longest = max(map(len, whole), default=0)

    def find(self, text: str) -> Iterator[int]:
        """The index at which each special token starts.

        An incomplete one at the end of the text counts too, since the next part could complete it.
        """
        start = -1
        while match := self._whole.search(text, start + 1):  # `finditer` would miss overlaps
            yield (start := match.start())
        end = len(text.rstrip())
        tail = range(max(0, end - self._longest), end)
        yield from (start for start in tail if text[start:end] in self._beginnings)

    def escape(self, text: str, starts: Iterable[int]) -> str:
        cuts = [0, *(start + 1 for start in sorted(set(starts))), len(text)]
        return self.mark.join(text[first:stop] for first, stop in pairwise(cuts))


def _adds_space_after_special_tokens(tokenizer: Tokenizer, special: list[AddedToken]) -> bool:
    between = special[0].content if special else ""
    token_ids = tokenizer.encode(f"a{between}a", add_special_tokens=False).ids
    return " " in tokenizer.decode(token_ids, skip_special_tokens=True).strip()


def _any_of(sorted_words: list[str]) -> str:
    """A pattern in the shape of a trie. A flat one would try thousands of tokens at every `<`."""
    if not sorted_words[0]:
        return ""
    branches = [
        re.escape(letter) + _any_of([word[1:] for word in words])
        for letter, words in groupby(sorted_words, key=lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
