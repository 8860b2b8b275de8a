"""Writes llguidance's Lark. Each method returns an expression to build further rules from."""

import json
from collections.abc import Iterable, Mapping

from llguidance import LLParserLimits

from eyrie.deploy.json_values import JsonObject

MAX_INDENT = 32
# These limits keep a mask to a few milliseconds, which the coordinator's loop can spare. An Earley
# row has an item for each property that may come next. The initial fuel covers all of the tools.
GRAMMAR_LIMITS = LLParserLimits(
    max_items_in_row=10_000, initial_lexer_fuel=10_000_000, verbose_errors=False
)

# The whitespace allowed between two JSON tokens. It is bounded, since a model that is denied the
# token that it wants turns to whitespace, and would write it until its tokens ran out.
_GAP = rf"[ ]|\n{{1,2}}[ \t]{{0,{MAX_INDENT}}}"
_COMMON = [
    # With this option the rules share their lexer with the `%json` ones, so alternatives can mix
    # them.
    '%llguidance {"ignore_once": true}',
    "gap: GAP?",
    f"GAP: /{_GAP}/",
    r"BLANKS: /[ \t\r\n]+/",
    "TEXT: /(?s:.+)/",
]


class Lark:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the words that llguidance matches by id, and never as text."""
        self._token_ids = token_ids
        self._names: dict[tuple[str, str], str] = {}
        self._definitions: list[str] = []
        self._num_reserved = 0

    def finish(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *rules, *self._definitions, *_COMMON])

    def rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"rule{len(self._names)}")

    def new_name(self) -> str:
        """A name for a rule that is referred to before it is defined."""
        self._num_reserved += 1
        return f"part{self._num_reserved}"

    def define(self, name: str, body: str) -> None:
        self._definitions.append(f"{name}: {body}")

    def lexeme(self, body: str) -> str:
        """`body` is a terminal, or comes from `json_lexeme`."""
        if body.startswith("%json"):
            return self.rule(body)
        return self._names.setdefault((body, ""), f"LEXEME{len(self._names)}")

    def text_without(self, terminals: Iterable[str]) -> str:
        """A terminal for any text that begins with none of `terminals`."""
        body = f"TEXT & ~({either(terminals)} TEXT?)"
        return self._names.setdefault((body, ""), f"TEXT{len(self._names)}")

    def word(self, word: str) -> str:
        return f"<[{self._token_ids[word]}]>" if word in self._token_ids else literal(word)

    def trigger(self, terminal: str) -> str:
        """A lazy rule, which ends the free text that it competes with as soon as it matches."""
        return self.rule(terminal, "[lazy]")

    def leading_to(self, marker: str, lead: str = "TEXT") -> str:
        """Text up to a marker.

        The parser sees only text, so a spelt-out marker counts as its token.
        """
        spelt = self.trigger(f"{lead}? {literal(marker)}")
        return f"({spelt} | {lead}? {self.word(marker)})" if marker in self._token_ids else spelt

    def any_token_of(self, words: Iterable[str]) -> list[str]:
        return [self.word(word) for word in words if word in self._token_ids]


def literal(text: str) -> str:
    # Lark's strings are JSON's, except that it wants DEL escaped.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_lexeme(schema: JsonObject) -> str:
    """A lexeme for a string or a number, which llguidance compiles from this schema."""
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


def quoted(terminal: str) -> str:
    return rf'"\"" ({terminal}) "\""'


def repeat(item: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"{item}{{{least},{'' if most is None else most}}}"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
