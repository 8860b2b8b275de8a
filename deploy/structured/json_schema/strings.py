"""The lexemes of strings and of property names, with as many of their keywords as compile."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache

from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.byte_matcher import ByteMatcher
from eyrie.deploy.structured.json_schema import limits
from eyrie.deploy.structured.json_schema.limits import SchemaBudget
from eyrie.deploy.structured.json_schema.numbers import MAX_FRACTION_DIGITS
from eyrie.deploy.structured.json_schema.patterns import (
    ANY_RAW_TEXT,
    ANY_TEXT,
    CHARACTER,
    RAW_CHARACTER,
    write_pattern,
)
from eyrie.deploy.structured.json_schema.regex_syntax import parse
from eyrie.deploy.structured.lark import either, json_lexeme, literal, quoted

ANY_STRING = json_lexeme({"type": "string"})

_FORMATS_WITH_DIGITS = {"date-time", "duration", "time"}
_FORMATS = {"date", "email", "hostname", "ipv4", "ipv6", "uri", "uuid", *_FORMATS_WITH_DIGITS}
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
# llguidance has formats only for JSON values. These are for names and raw strings.
_FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "time": f"^{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
_MAX_NUMERAL_LENGTH = 64  # bounds a time or a Decimal, whose digits could otherwise go on for ever
_MAX_LENGTH = 10**9


class Strings:
    """Writes one schema's string lexemes.

    It caches compilations, since a pattern may repeat often.
    """

    def __init__(self, budget: SchemaBudget) -> None:
        self._budget = budget
        self._is_affordable = cache(self._spend_on_pattern)
        self._try = cache(self._compile)
        self._write_pattern = cache(write_pattern)

    def write_value(self, schemas: Sequence[JsonObject]) -> str | None:
        """Returns None if no string fits all the schemas."""
        for lexeme in self._from_strictest(schemas):
            if lexeme == ANY_STRING or not (error := self._try(lexeme).error):
                return lexeme
            if "Unsatisfiable" in error:
                return None
        return ANY_STRING

    def write_raw(self, schemas: Sequence[JsonObject]) -> str:
        """A terminal for the string without quotes or escapes."""
        patterns, formats, least, most = self._keywords(schemas)
        patterns += [_FORMAT_PATTERNS[each] for each in formats if each in _FORMAT_PATTERNS]
        terms = [term for each in patterns if (term := self._write_pattern(each, is_raw=True))]
        lengths = [] if (least, most) == (0, None) else [_write_lengths(least, most, RAW_CHARACTER)]
        terminals = (" & ".join(each) for each in (terms + lengths, terms, lengths) if each)
        return next((f"({t})" for t in terminals if not self._try(quoted(t)).error), ANY_RAW_TEXT)

    def matches(self, lexeme: str, text: str) -> bool:
        self._budget.deadline.check()
        spelt = json.dumps(text, ensure_ascii=False)
        return lexeme == ANY_STRING or self._try(lexeme).matches(spelt)

    def finds(self, pattern: str, text: str) -> bool | None:
        """Whether the pattern matches the text. None if it cannot be expressed exactly."""
        terminal = self.write_name_pattern(pattern, is_exact=True)
        return self.matches(quoted(terminal), text) if terminal else None

    def write_name_pattern(self, pattern: str, is_exact: bool = False) -> str | None:
        terminal = self._is_affordable(pattern) and self._write_pattern(pattern, is_exact)
        return terminal if terminal and not self._try(quoted(terminal)).error else None

    def write_name(
        self, schemas: Sequence[JsonObject], taken: Sequence[str], unlike: Sequence[str]
    ) -> str | None:
        """An unquoted name that fits the schemas, and is not in `taken` or like `unlike`."""
        free = ANY_TEXT
        if taken:
            free += f" & ~{either(literal(json.dumps(n, ensure_ascii=False)[1:-1]) for n in taken)}"
        patterns = [each["pattern"] for each in schemas if "pattern" in each]
        patterns += [
            _FORMAT_PATTERNS[s["format"]] for s in schemas if s.get("format") in _FORMAT_PATTERNS
        ]
        terms = list(map(self.write_name_pattern, patterns))
        terms += [f"~({t})" for each in unlike if (t := self.write_name_pattern(each, True))]
        if (lengths := _lengths(schemas)) != (0, None):
            terms.append(_write_lengths(*lengths))
        if not any(terms):
            return f"({free})"
        terminal = f"({' & '.join([free, *filter(None, terms)])})"
        if "NoExtension" in (error := self._try(quoted(terminal)).error):
            return None
        return f"({free})" if error else terminal

    def _keywords(
        self, schemas: Sequence[JsonObject]
    ) -> tuple[list[str], list[str], int, int | None]:
        """The patterns, the formats, and the least and the most characters."""
        formats = sorted({each.get("format", "") for each in schemas} & _FORMATS)
        given = [each["pattern"] for each in schemas if "pattern" in each]
        patterns = [_end_digits(each) for each in given if self._is_affordable(each)]
        least, most = _lengths(schemas)
        is_decimal = any(each.startswith(_PYDANTIC_DECIMAL) for each in given)
        if most is None and (is_decimal or _FORMATS_WITH_DIGITS.intersection(formats)):
            most = max(least, _MAX_NUMERAL_LENGTH)
        return patterns, formats, least, most

    def _from_strictest(self, schemas: Sequence[JsonObject]) -> Iterator[str]:
        patterns, formats, least, most = self._keywords(schemas)
        lengths = {"minLength": least} if least else {}
        lengths |= {} if most is None else {"maxLength": most}

        def native(patterns: list[str], formats: list[str], lengths: dict[str, int]) -> str:
            parts = [{"pattern": each} for each in patterns] + [{"format": f} for f in formats]
            return json_lexeme({"type": "string"} | lengths | ({"allOf": parts} if parts else {}))

        yield native(patterns, formats, lengths)
        terms = [term for each in patterns if (term := self._write_pattern(each))]
        if terms and lengths:
            yield quoted(" & ".join([*terms, _write_lengths(least, most)]))
        if terms:
            yield quoted(" & ".join(terms))
        yield from (native([each], [], {}) for each in patterns)
        yield native([], formats, lengths)
        yield native([], formats, {})
        yield native([], [], lengths)

    def _compile(self, lexeme: str) -> ByteMatcher:
        self._budget.deadline.check()
        return ByteMatcher.of_lexeme(lexeme)

    def _spend_on_pattern(self, pattern: str) -> bool:
        if not self._budget.try_to_spend(limits.PATTERN_TEXT, len(pattern)):
            return False
        root = parse(pattern)
        is_folded = re.search(r"\(\?[a-zA-Z]{0,8}i", pattern)
        num_wide = len(re.findall(r"\\[pP]|\[" if is_folded else r"\\[pP]", pattern))
        is_short = root is not None and root.fixed_length <= limits.FIXED_TEXT.most
        return is_short and self._budget.try_to_spend(limits.WIDE_CLASSES, num_wide)


def _end_digits(pattern: str) -> str:
    """pydantic's pattern for a Decimal lacks a `$`, and zod's for a time has endless seconds."""
    if pattern.startswith(_PYDANTIC_DECIMAL):
        return f"{pattern}$"
    return pattern.replace(r"(?:\.\d+)?", rf"(?:\.\d{{1,{MAX_FRACTION_DIGITS}}})?")


def _lengths(schemas: Sequence[JsonObject]) -> tuple[int, int | None]:
    least = int(max((each.get("minLength", 0) for each in schemas), default=0))
    most = int(min((each.get("maxLength", _MAX_LENGTH) for each in schemas), default=_MAX_LENGTH))
    return least if least <= limits.FIXED_TEXT.most else 0, most if most < _MAX_LENGTH else None


def _write_lengths(least: int, most: int | None, character: str = CHARACTER) -> str:
    return f"/(?:{character[1:-1]}){{{least},{'' if most is None else most}}}/"
