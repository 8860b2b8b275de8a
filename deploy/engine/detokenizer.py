"""Turns tokens into text as they come, without splitting a character or leaking a stop string.

`tokenizers.decoders.DecodeStream` is not used: it takes quadratic time over a run of tokens that
end in mid-character, and it cannot flush them.
"""

from collections.abc import Collection, Mapping, Sequence

from tokenizers import Tokenizer

from eyrie.deploy.parsers.controls import CONTROLS
from eyrie.deploy.parsers.output_parser import StopSplitter

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT_TOKENS = 16
_MAX_OPEN_TOKENS, _NUM_KEPT_OPEN = 32, 8


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        silent_ids: Collection[int] = (),
        preceding_ids: Sequence[int] = (),
        markers: Mapping[int, str] | None = None,
        min_tokens: int = 0,
        splitter: StopSplitter | None = None,
        skip_special_tokens: bool = True,
        includes_stop: bool = False,
    ) -> None:
        """`preceding_ids` is the text that this continues, which decides whether a space leads.

        The special tokens in `markers` are never skipped, and have the texts given there. A stop
        string cannot end within the first `min_tokens` tokens, nor in what the `splitter` exempts.
        """
        self.stop_string: str | None = None  # the one that ended the text
        self._skips_special, self._includes_stop = skip_special_tokens, includes_stop
        self._tokenizer, self._stop, self._silent_ids = tokenizer, stop, silent_ids
        self._markers, self._num_exempt = markers or {}, min_tokens
        self._splitter = splitter if stop else None
        # A token's text depends on those before it, so new ones are decoded behind a few old ones.
        endings = (list(preceding_ids[-count:]) for count in range(1, _MAX_CONTEXT_TOKENS))
        self._old_ids = next(filter(self._is_whole_text, endings), [])
        self._new_ids: list[int] = []
        self._num_read = 0  # characters of the new ids' text that are already accounted for
        self._held = ""  # text that may yet turn out to begin a stop string

    @property
    def is_stopped(self) -> bool:
        return self.stop_string is not None

    def extend(self, token_ids: list[int], is_last: bool) -> tuple[str, list[str]]:
        """Returns the text that is now certain, and the text of each token up to a stop string."""
        token_texts: list[str] = []
        passed = ""  # text that no stop string can reach any more
        for count, token_id in enumerate(token_ids, 1):
            is_end = is_last and count == len(token_ids)
            content = self._decode_next(token_id, is_end)
            token_texts.append(content.rstrip(CONTROLS))
            if self._splitter:
                exempt, content = self._splitter.split(content, is_end)
                if exempt:
                    passed, self._held = passed + self._held + exempt, ""
            num_old = len(self._held)
            self._held += content
            self._num_exempt -= 1
            if self._num_exempt < 0 and (found := self._find_stop(num_old)):
                end, self.stop_string = found
                return passed + self._held[:end], token_texts
        certain = len(self._held) if is_last else self._first_possible_stop()
        text, self._held = self._held[:certain], self._held[certain:]
        return passed + text, token_texts

    def _decode_next(self, token_id: int, is_last: bool) -> str:
        if token_id in self._silent_ids:
            return self._read(is_last)
        if token_id in self._markers:
            text = self._read(is_last=True) + self._markers[token_id]
            self._old_ids, self._new_ids, self._num_read = [], [], 0
            return text
        self._new_ids.append(token_id)
        return self._read(is_last)

    def _find_stop(self, num_old: int) -> tuple[int, str] | None:
        """Where the text ends, and the first stop string that ends after `num_old` characters."""
        found = (
            (at + len(stop) * self._includes_stop, stop)
            for stop in self._stop
            if (at := self._held.find(stop, max(0, num_old - len(stop) + 1))) >= 0
        )
        return min(found, default=None)

    def _read(self, is_last: bool) -> str:
        text = self._decode(self._old_ids + self._new_ids)[len(self._decode(self._old_ids)) :]
        whole = text if is_last else text.rstrip(_UNFINISHED)
        fresh = whole[self._num_read :]
        self._num_read += len(fresh)
        if text and whole == text:
            self._old_ids, self._new_ids, self._num_read = self._new_ids, [], 0
        elif len(self._new_ids) > _MAX_OPEN_TOKENS:
            fresh += self._shorten(text)
        return fresh

    def _shorten(self, text: str) -> str:
        """Drop old tokens, so that a run that never ends on a whole character stays cheap."""
        if not text:
            self._new_ids = []
            return ""
        self._old_ids, self._new_ids = [], self._new_ids[-_NUM_KEPT_OPEN:]
        tail, unread = self._decode(self._new_ids), text[self._num_read :]
        num_open = min(len(unread), len(tail) - len(tail.rstrip(_UNFINISHED)))
        self._num_read = len(tail) - num_open
        return unread[: len(unread) - num_open]

    def _first_possible_stop(self) -> int:
        for at in range(len(self._held)):
            if any(stop.startswith(self._held[at:]) for stop in self._stop):
                return at
        return len(self._held)

    def _is_whole_text(self, token_ids: list[int]) -> bool:
        text = self._decode(token_ids)
        return bool(text) and _UNFINISHED not in text

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=self._skips_special))
