"""The fixed words around a call's name and arguments, which the grammar and the parser share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from eyrie.deploy.parsers.cursor import Cursor, Parsing
from eyrie.deploy.structured.lark import Lark, literal


@dataclass(frozen=True)
class OptionalWords:
    """The first word decides whether the others follow."""

    first: str
    others: "Phrase" = ()


@dataclass(frozen=True)
class CharacterRun:
    """Characters that the parser skips, such as a call id that the model makes up."""

    characters: str  # a regular expression's class
    count: int
    quote: str = ""


Phrase: TypeAlias = tuple[str | OptionalWords | CharacterRun, ...]


def write_phrase(phrase: Phrase, lark: Lark, gap: str) -> str:
    """The phrase as a grammar rule, in which each word may have a `gap` after it."""
    return _write(phrase, lark.word, gap)


def spell_phrase(phrase: Phrase) -> str:
    """The phrase as part of a terminal, which matches exactly the text that `read_phrase` takes."""
    return _write(phrase, literal, "BLANKS?")


def _write(phrase: Phrase, write_word: Callable[[str], str], gap: str) -> str:
    def write(word: str | OptionalWords | CharacterRun) -> str:
        match word:
            case OptionalWords(first, others):
                return f"({_write((first, *others), write_word, gap)})?"
            case CharacterRun(characters, count, quote):
                return f"/{quote}[{characters}]{{{count}}}{quote}/ {gap}"
        return f"{write_word(word)} {gap}"

    return " ".join(map(write, phrase))


def read_phrase(phrase: Phrase, cursor: Cursor) -> Parsing[bool]:
    """Take as much of the phrase as matches. Returns whether that was all of it."""
    for word in phrase:
        yield from cursor.take_whitespace()
        match word:
            case OptionalWords(first, others):
                if (yield from cursor.take(first)) and not (yield from read_phrase(others, cursor)):
                    return False
            case CharacterRun(characters, _, quote):
                yield from cursor.take_run(re.compile(f"[{quote}{characters}]*"))
            case _ if not (yield from cursor.take(word)):
                return False
    return True


def words_of(phrase: Phrase) -> list[str]:
    words: list[str] = []
    for word in phrase:
        if isinstance(word, OptionalWords):
            words += [word.first, *words_of(word.others)]
        elif isinstance(word, str):
            words.append(word)
    return words
