"""Asks llguidance about a grammar by bytes, without the model's vocabulary."""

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
        matcher.compute_bitmask()  # some faults show only now
        return cls(matcher)

    @property
    def error(self) -> str:
        """Why it does not compile or matches nothing, if that is so."""
        return self._matcher.get_error()

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy())

    def advance(self, text: str) -> bool:
        """Says whether the grammar allows the text next. If not, the matcher is of no more use."""
        token_ids = list(text.encode())
        return self._matcher.try_consume_tokens(token_ids) == len(token_ids)

    def matches(self, text: str) -> bool:
        trial = self.copy()
        return trial.advance(text) and trial._matcher.is_accepting()
