"""The structure that all tool-call formats share. Each format's module gives its own words.

opener opening CALL (separator CALL)* closing
CALL: before_name NAME after_name ARGUMENTS after_arguments

A format that writes each call in a block of its own gives only the words of a CALL.
"""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from eyrie.cluster.errors import RequestError
from eyrie.deploy.parsers.cursor import Cursor, Parsing, Write
from eyrie.deploy.parsers.phrases import Phrase, words_of
from eyrie.deploy.structured.json_schema.grammar import write_json
from eyrie.deploy.structured.json_schema.shapes import Shape
from eyrie.deploy.structured.lark import Lark

# Reads a call's arguments, and writes them as a JSON object.
ArgumentReader: TypeAlias = Callable[[Cursor, Write], Parsing[None]]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    openers: tuple[str, ...] = ()  # any one of them ends the free text
    needs_opener: bool = True  # otherwise a completion may also begin directly with its calls
    opening: Phrase = ()
    before_name: Phrase = ()
    after_name: Phrase
    after_arguments: Phrase = ()
    separator: Phrase = ()
    closing: Phrase = ()
    # The token at which the model stops for results. Not every checkpoint lists it as an end token.
    stop_token: str = ""
    has_gaps: bool = True
    quotes_names: bool = True

    @property
    def words(self) -> list[str]:
        call = self.before_name + self.after_name + self.after_arguments
        return [*self.openers, *words_of(self.opening + call + self.separator + self.closing)]

    def spell_name(self, name: str) -> str:
        if self.quotes_names:
            return json.dumps(name, ensure_ascii=False)
        if re.search(r"[\s()\[\]]", name) or any(w in name for w in words_of(self.after_name)):
            raise RequestError(
                f"this model cannot call {name[:64]!r}: name it without spaces and brackets",
                param="tools",
            )
        return name

    def make_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def write_arguments(self, shape: Shape, lark: Lark) -> str:
        return write_json(shape, lark)

    def make_reader(self, shape: Shape) -> ArgumentReader:
        return Cursor.copy_json
