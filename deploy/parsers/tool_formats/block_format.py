"""The structure of a completion in blocks. A format's own module gives its tokens.

BLOCK: START name? (THINKING | TEXT | CALL) payload END

The prompt usually ends with the first START, and the end token may replace the last END.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from eyrie.deploy.parsers.controls import Control
from eyrie.deploy.parsers.tool_formats.base import ToolFormat


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    tokens: Mapping[Control, str]
    other_texts: tuple[str, ...]  # the tokens of kinds that are read as text, and never asked for
    calls: ToolFormat  # the payload of a call

    @property
    def controls(self) -> dict[str, Control]:
        """What the parser is given for each token."""
        own = {token: control for control, token in self.tokens.items()}
        return own | dict.fromkeys(self.other_texts, Control.TEXT)
