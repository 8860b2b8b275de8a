"""The characters that stand for a block's special tokens in the text that a parser is given.

They are lone surrogates, which decoded text never holds. So a model that spells out one of these
tokens, in an answer about its own format, has written only text.
"""

import re
from enum import StrEnum


class Control(StrEnum):
    START = chr(0xD800)
    THINKING = chr(0xD801)
    TEXT = chr(0xD802)
    CALL = chr(0xD803)
    END = chr(0xD804)


CONTROLS = "".join(Control)
UNTIL_CONTROL = re.compile(f"[^{CONTROLS}]*")
