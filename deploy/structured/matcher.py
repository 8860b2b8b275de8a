"""llguidance's view of the vocabulary, and its matchers, which give a grammar's token masks."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from eyrie.cluster.engine_messages import Grammar
from eyrie.cluster.errors import RequestError
from eyrie.deploy.structured.lark import GRAMMAR_LIMITS
from eyrie.models.errors import first_line

_WALK_S = 0.002  # the time for one request's masks, after which its remaining drafts are dropped


class Vocabulary:
    """Building it holds the GIL for up to a second, so do that before serving."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Collection[int]) -> None:
        self._eos_ids = frozenset(eos_ids)
        self._tokens: LLTokenizer | None = None
        try:
            size = max(size, tokenizer.get_vocab_size())
            self._tokens = LLTokenizer(tokenizer.to_str(), size, sorted(eos_ids) or None)
        except ValueError as error:  # plain text can still be served
            self._error = first_line(error)

    def require(self, param: str) -> LLTokenizer:
        if self._tokens is None:
            message = f"{param} is not supported with this model's tokenizer: {self._error}"
            raise RequestError(message, param=param)
        return self._tokens

    def bytes_of(self, token_id: int) -> bytes:
        return self.require("logprobs").decode_bytes([token_id])

    def compile(self, grammar: Grammar) -> "LLGuidanceMatcher":
        """Call it in a thread."""
        param = grammar.param
        if not self._eos_ids:
            raise RequestError(f"{param} needs a model that has an end token", param=param)
        make = partial(
            LLMatcher, self.require(param), grammar.lark, log_level=0, limits=GRAMMAR_LIMITS
        )
        matcher = make()
        matcher.compute_bitmask()  # some errors show only when a mask is computed
        wrapped = LLGuidanceMatcher(matcher, make, self._eos_ids, param)
        wrapped.advance([])
        return wrapped


@dataclass
class LLGuidanceMatcher:
    """A `GrammarMatcher`.

    A matcher and its copies share a budget of lexer states, which even a rejected draft uses up. So
    a matcher that fails is rebuilt, and only if the new one fails too is the grammar at fault.
    """

    _matcher: LLMatcher
    _make_matcher: Callable[[], LLMatcher]
    _eos_ids: frozenset[int]
    _param: str
    _accepted_ids: list[int] = field(default_factory=list)

    def copy(self) -> Self:
        return replace(
            self, _matcher=self._matcher.deep_copy(), _accepted_ids=self._accepted_ids[:]
        )

    def look_ahead(self, drafts: Sequence[int]) -> tuple[list[int], list[bytes]]:
        found = self._walk(drafts)
        if not self._matcher.is_error():
            return found
        self._rebuild()
        return self._walk([])

    def advance(self, token_ids: list[int]) -> None:
        """A matcher that has failed stays failed, so an error in `look_ahead` is raised here."""
        # A matcher at its grammar's end takes no more tokens, not even an end token.
        token_ids = [each for each in token_ids if each not in self._eos_ids]
        self._accepted_ids += token_ids
        if not self._matcher.is_error() and not self._matcher.consume_tokens(token_ids):
            self._rebuild()
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0][:300]
            raise RequestError(f"{self._param} cannot be enforced: {reason}", param=self._param)

    def _rebuild(self) -> None:
        self._matcher = self._make_matcher()
        self._matcher.consume_tokens(self._accepted_ids)

    def _walk(self, drafts: Sequence[int]) -> tuple[list[int], list[bytes]]:
        """Where the grammar allows only one token, that token replaces the draft."""
        deadline = time.thread_time() + _WALK_S
        kept, masks = list[int](), [self._matcher.compute_bitmask()]
        for draft in drafts:
            allowed = int.from_bytes(masks[-1], "little")
            token_id = allowed.bit_length() - 1 if allowed.bit_count() == 1 else draft
            is_legal = token_id not in self._eos_ids and allowed >> token_id & 1
            if not is_legal or time.thread_time() > deadline:
                break
            self._matcher.consume_token(token_id)
            kept.append(token_id)
            masks.append(self._matcher.compute_bitmask())
        if kept:
            self._matcher.rollback(len(kept))
        return kept, masks
