"""What every format of tool calls has in common. Each states its own words, in its own file.

opener opening CALL (separator CALL)* closing
CALL: before_name NAME after_name ARGUMENTS after_arguments
"""

import json
import re
import secrets
from dataclasses import dataclass

from eyrie.cluster.errors import RequestError
from eyrie.deploy.parsers.cursor import Cursor, Parsing, Write
from eyrie.deploy.parsers.phrases import Phrase, words_of
from eyrie.deploy.structured.json_schema.grammar import write_json
from eyrie.deploy.structured.json_schema.shapes import Shape
from eyrie.deploy.structured.lark import Lark


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    openers: tuple[str, ...]  # any one of them ends the free text
    needs_opener: bool = True  # else an answer may also begin with its calls
    opening: Phrase = ()
    before_name: Phrase = ()
    after_name: Phrase
    after_arguments: Phrase = ()
    separator: Phrase
    closing: Phrase = ()
    has_gaps: bool = True
    quotes_names: bool = True

    @property
    def words(self) -> list[str]:
        call = self.before_name + self.after_name + self.after_arguments
        return [*self.openers, *words_of(self.opening + call + self.separator + self.closing)]

    def spell_name(self, name: str) -> str:
        if self.quotes_names:
            return json.dumps(name, ensure_ascii=False)
        if re.search(r"[\s()\[\]]", name):
            raise RequestError(
                f"this model cannot call {name[:64]!r}: name it without blanks and brackets",
                param="tools",
            )
        return name

    def make_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def write_arguments(self, shape: Shape, lark: Lark) -> str:
        return write_json(shape, lark)

    def read_arguments(self, cursor: Cursor, write: Write) -> Parsing[None]:
        """Writes them as a JSON object."""
        return cursor.copy_json(write)
