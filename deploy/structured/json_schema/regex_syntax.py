"""Reads the regular expressions in schemas, which are written for JavaScript or Python."""

import re
from dataclasses import dataclass, field

_ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w"
    r"|\\[pPxu]\{[\w=]{1,64}\}|\\u\w{4}|\\x\w\w|\\k<\w{1,64}>|\\."
)
_POSIX_CLASS = r"\[:[a-z]{1,8}:\]"
_CLASS = rf"\[\^?(?:{_POSIX_CLASS}|\\.|[^\]\\])*+\]?"
_OPENING = r"\((?:\?(?:<?[=!]|P?<\w{1,64}>|[a-zA-Z-]{0,8}:))?"
_FLAGS = r"\(\?[a-zA-Z-]{1,8}\)"
_QUANTIFIER = re.compile(r"([*+?]|\{(?:([0-9]{1,9})(?:,[0-9]{0,9})?|,[0-9]{1,9})\})[?+]?")
_PIECE = re.compile(f"{_ESCAPE}|{_CLASS}|{_FLAGS}|{_OPENING}|{_QUANTIFIER.pattern}|.", re.DOTALL)
_CLASS_PIECE = re.compile(rf"{_POSIX_CLASS}|\\[dDsSwW]-|-\\[dDsSwW]|{_ESCAPE}|.", re.DOTALL)
_RESPELLINGS = {r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": r"[\s\S]", "{": r"\{", "}": r"\}"}
_MAX_NESTING = 32


@dataclass
class Node:
    """One character, class or assertion; or a group, whose `text` is its opening."""

    text: str
    alternatives: list[list["Node"]] = field(default_factory=list)
    quantifier: str = ""
    min_times: int = 1

    @property
    def fixed_length(self) -> int:
        """The characters that the longest alternative forces. Nested repeat counts multiply."""
        lengths = (sum(node.fixed_length for node in nodes) for nodes in self.alternatives)
        return max(lengths, default=self.text not in "^$") * max(1, self.min_times)


def parse(pattern: str) -> Node | None:
    """The whole pattern as one group, or None if it is unbalanced or nested too deeply."""
    groups = [Node("(", [[]])]
    for match in _PIECE.finditer(pattern):
        piece, nodes = match[0], groups[-1].alternatives[-1]
        if piece == "|":
            groups[-1].alternatives.append([])
        elif piece == ")":
            groups.pop()
        elif nodes and (count := _QUANTIFIER.fullmatch(piece)):
            nodes[-1].quantifier = count[1]
            nodes[-1].min_times *= int(count[2] or 1) or 1
        elif re.fullmatch(_OPENING, piece):
            nodes.append(Node(piece, [[]]))
            groups.append(nodes[-1])
        else:
            nodes.append(Node(piece))
        if not 0 < len(groups) <= _MAX_NESTING:
            return None
    return groups[0] if len(groups) == 1 else None


def make_portable(pattern: str) -> str:
    """Rewrite syntax that JavaScript or Python allows, but Rust's engines refuse or misread."""
    return _PIECE.sub(lambda match: _respell(match[0]), pattern)


def _respell(piece: str) -> str:
    if piece in _RESPELLINGS:
        return _RESPELLINGS[piece]
    if piece.startswith("{,"):
        return "{0" + piece[1:]
    if piece.startswith("["):
        return "[" + _CLASS_PIECE.sub(lambda match: _respell_in_class(match[0]), piece[1:])
    return _respell_escape(piece)


def _respell_in_class(piece: str) -> str:
    if piece in ("[", "&", "~"):  # Rust uses these to combine classes
        return "\\" + piece
    if len(piece) == 3 and "-" in (piece[0], piece[2]):  # beside a class, it makes no range
        return piece.replace("-", r"\-")
    return _respell_escape(piece)


def _respell_escape(piece: str) -> str:
    if re.fullmatch(r"(\\u[dD][0-9a-fA-F]{3}){2}", piece):
        return bytes.fromhex(piece.replace(r"\u", "")).decode("utf-16-be")
    is_needless = len(piece) == 2 and piece[0] == "\\" and (piece[1] in "<>" or not piece.isascii())
    return piece[1] if is_needless else piece
