"""Matches text against an llguidance grammar byte by byte, without the model's vocabulary."""

from dataclasses import dataclass
from typing import Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from eyrie.deploy.structured.lark import GRAMMAR_LIMITS, Lark

_BYTES = LLTokenizer("byte")
# A lexeme must leave most of a grammar's fuel to the others.
_LEXEME_LIMITS = LLParserLimits(initial_lexer_fuel=300_000, verbose_errors=False)


@dataclass(frozen=True)
class ByteMatcher:
    _matcher: LLMatcher

    @classmethod
    def of_grammar(cls, grammar: str) -> Self:
        return cls(LLMatcher(_BYTES, grammar, log_level=0, limits=GRAMMAR_LIMITS))

    @classmethod
    def of_lexeme(cls, body: str) -> Self:
        lark = Lark({})
        grammar = lark.finish(lark.lexeme(body))
        matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_LEXEME_LIMITS)
        matcher.compute_bitmask()  # some errors show only when a mask is computed
        return cls(matcher)

    @property
    def error(self) -> str:
        """Why the grammar does not compile or matches nothing, or "" if it is sound."""
        return self._matcher.get_error()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy())

    def advance(self, text: str) -> bool:
        """Returns whether the grammar allows the text next. If not, it takes what it can."""
        token_ids = list(text.encode())
        return self._matcher.try_consume_tokens(token_ids) == len(token_ids)

    def matches(self, text: str) -> bool:
        trial = self.copy()
        return trial.advance(text) and trial.is_complete
