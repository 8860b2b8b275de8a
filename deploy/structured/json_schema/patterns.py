"""Turns a schema's `pattern` into a Lark terminal for the inside of a string.

llguidance's regular expressions have no look-ahead, but its terminals have `&` and `~`. So
`(?!a)b` is written as `b & ~(a ...)`, where `b` is all the rest of the string.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache

from eyrie.deploy.structured.byte_matcher import ByteMatcher
from eyrie.deploy.structured.json_schema.regex_syntax import Node, parse
from eyrie.deploy.structured.lark import either

# Each character has one spelling, or `~` would let the other through.
_UNESCAPED = r'[^"\\\x00-\x1f]'
_ESCAPED = '"\\\b\f\n\r\t'
CHARACTER = rf'/{_UNESCAPED}|\\["\\bfnrt]/'
ANY_TEXT = f"{CHARACTER}*"
RAW_CHARACTER = "/(?s:.)/"
ANY_RAW_TEXT = f"{RAW_CHARACTER}*"

_LOOK_AHEAD = ("(?=", "(?!")
_ASSERTIONS = ("^", "$", r"\b", r"\B", *_LOOK_AHEAD, "(?<=", "(?<!")
_ASCII_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]"}
_MAX_LENGTH = 50_000  # alternatives each get a copy of what follows them


class _InexpressibleError(Exception):
    pass


@dataclass(frozen=True)
class _Mode:
    is_exact: bool
    is_raw: bool

    @property
    def character(self) -> str:
        return RAW_CHARACTER if self.is_raw else CHARACTER

    @property
    def any_text(self) -> str:
        return f"{self.character}*"


def write_pattern(pattern: str, is_exact: bool = False, is_raw: bool = False) -> str | None:
    """Unless `is_exact`, it leaves out what it cannot express, and so matches more.

    A raw string has none of JSON's escapes.
    """
    root, mode = parse(pattern), _Mode(is_exact, is_raw)
    try:
        return _write([root], mode.any_text, mode, is_search=True) if root else None
    except _InexpressibleError:
        return None


def _write(nodes: list[Node], rest: str, mode: _Mode, is_search: bool = False) -> str:
    """A terminal for `nodes` followed by `rest`. With `is_search`, any text may come first."""
    for at, node in reversed(list(enumerate(nodes))):
        if node.text == "^":
            is_search &= at > 0
        elif node.text == "$":
            rest = '""'
        elif node.text in _LOOK_AHEAD and not node.quantifier:
            rest = _write_look_ahead(node, rest, mode)
        elif _is_group(node) and node.quantifier in ("", "?") and _has_assertion(node):
            leads = is_search and at == 0 and not node.quantifier
            ways = [_write(way, rest, mode, leads) for way in node.alternatives]
            rest = either([*ways, rest] if node.quantifier else ways)
            is_search &= not leads
        else:
            rest = f"/(?:{_write_regex(node, mode)})/ {rest}"
        if len(rest) > _MAX_LENGTH:
            raise _InexpressibleError
    return f"{mode.any_text} {rest}" if is_search else rest


def _write_look_ahead(node: Node, rest: str, mode: _Mode) -> str:
    is_negative = node.text == "(?!"
    inner = replace(mode, is_exact=mode.is_exact or is_negative)
    try:
        ahead = either(_write(way, mode.any_text, inner) for way in node.alternatives)
    except _InexpressibleError:
        if mode.is_exact:
            raise
        return rest
    return f"({rest} & {'~' if is_negative else ''}{ahead})"


def _write_regex(node: Node, mode: _Mode) -> str:
    is_reference = re.match(r"\\[1-9k]", node.text)
    if node.text in _ASSERTIONS or is_reference:
        if mode.is_exact:
            raise _InexpressibleError
        return f"(?:{mode.character[1:-1]})*" if is_reference else ""
    if _is_group(node):
        ways = ("".join(_write_regex(each, mode) for each in way) for way in node.alternatives)
        return f"(?:{'|'.join(ways)}){node.quantifier}"
    if node.text.startswith("("):  # flags
        raise _InexpressibleError
    return _write_character(node.text, mode.is_raw) + node.quantifier


@lru_cache(maxsize=256)
def _write_character(piece: str, is_raw: bool) -> str:
    if piece.isalnum():
        return piece
    if len(piece) == 1:
        piece = r"[^\n]" if piece == "." else rf"\x{{{ord(piece):x}}}"
    piece = re.sub(r"\\(.)", lambda m: _ASCII_CLASSES.get(m[1], m[0]), piece)
    piece = re.sub(r"\\?[/\n]|\\.", lambda m: _spell_in_lark(m[0]), piece)
    matcher = ByteMatcher.of_lexeme(f"/{piece}/")
    if matcher.error:
        raise _InexpressibleError
    if is_raw:
        return f"(?:{piece})"
    escapes = [re.escape(json.dumps(each)[1:-1]) for each in _ESCAPED if matcher.matches(each)]
    return f"(?:{'|'.join([f'[{piece}&&{_UNESCAPED}]', *escapes])})"


def _spell_in_lark(piece: str) -> str:
    return rf"\x{ord(piece[-1]):02x}" if piece[-1] in "/\n" else piece


def _is_group(node: Node) -> bool:
    return node.text in ("(", "(?:") or (node.text.endswith(">") and bool(node.alternatives))


def _has_assertion(node: Node) -> bool:
    inner = (each for way in node.alternatives for each in way)
    return node.text in _ASSERTIONS or any(map(_has_assertion, inner))
