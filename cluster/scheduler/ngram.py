"""Prompt lookup: drafts by copying, since text that has begun to repeat usually goes on."""

from collections.abc import Sequence

_MIN_NGRAM, _MAX_NGRAM = 3, 16  # after a shorter match, a trained drafter is right more often


class NgramProposer:
    """Follows one sequence as it grows."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that searching runs at the speed of C

    def propose(self, token_ids: Sequence[int], count: int) -> list[int]:
        """The tokens after the longest, latest earlier match of the sequence's end, if any."""
        self._text += "".join(map(chr, token_ids[len(self._text) :]))
        text, source = self._text, None
        for length in range(_MIN_NGRAM, _MAX_NGRAM + 1):
            if (start := text.rfind(text[-length:], 0, source or len(text) - 1)) < 0:
                break
            source = start + length
        if source is None:
            return []
        following = text[source : source + count]  # a match near the end is repeated
        return [ord(following[n % len(following)]) for n in range(count)]
