"""The lexeme of a number within bounds.

Its digits are bounded too. A model that has begun to repeat a digit would otherwise never stop.
"""

import math
import sys
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.byte_matcher import ByteMatcher
from eyrie.deploy.structured.lark import either, json_lexeme

MAX_WHOLE_DIGITS = 40  # enough for 128 bits
MAX_FRACTION_DIGITS = 20  # enough for a double that is printed without an exponent

_WHOLE = f"(0|[1-9][0-9]{{0,{MAX_WHOLE_DIGITS - 1}}})"
_FRACTION = rf"(\.[0-9]{{1,{MAX_FRACTION_DIGITS}}})?"
# The value still fits a double.
_EXPONENT = "([eE](-[0-2]?[0-9]{1,2}|[+]?([01]?[0-9]{1,2}|2[0-5][0-9])))?"
_MAX_EXACT = 2**53  # llguidance keeps every bound as a double


def write_number(schemas: Sequence[JsonObject], is_integer: bool) -> str | None:
    """Returns None if no number fits all the schemas."""
    # Numbers are counted in units of their last digit.
    scale = 1 if is_integer else 10**MAX_FRACTION_DIGITS
    largest = 10**MAX_WHOLE_DIGITS * scale - 1
    lower, upper = _bounds(schemas, "Minimum", 1), _bounds(schemas, "Maximum", -1)
    low = max([-largest, *(math.ceil(bound * scale) for bound in lower)])
    high = min([largest, *(math.floor(bound * scale) for bound in upper)])
    if low <= high and (multiple := _write_multiple(schemas, low, high, scale)):
        return multiple
    ways = []
    if high >= max(low, 0):
        ways.append(_write_magnitude(max(low, 0), high, largest, scale))
    if low <= min(high, -1):
        ways.append(f'"-" {_write_magnitude(max(-high, 0), -low, largest, scale)}')
    if not is_integer:
        ways += _write_scientific(lower, upper)
        ways += [f'"-" {w}' for w in _write_scientific([-b for b in upper], [-b for b in lower])]
    return either(ways) if ways else None


def is_within_bounds(number: float, schemas: Sequence[JsonObject]) -> bool:
    lower, upper = _bounds(schemas, "Minimum", 1), _bounds(schemas, "Maximum", -1)
    exact = _as_written(number)
    return all(exact >= bound for bound in lower) and all(exact <= bound for bound in upper)


def _bounds(schemas: Sequence[JsonObject], name: str, inwards: int) -> list[Fraction]:
    """Inclusive bounds.

    An exclusive one moves inwards by one double, since 0.99999999999999999 is 1.
    """
    bounds = [_as_written(each[name.lower()]) for each in schemas if name.lower() in each]
    for bound in (each[f"exclusive{name}"] for each in schemas if f"exclusive{name}" in each):
        is_small = abs(bound) < _MAX_EXACT
        inside = math.nextafter(bound, inwards * math.inf) if is_small else int(bound) + inwards
        bounds.append(_as_written(inside))
    return bounds


def _as_written(number: float) -> Fraction:
    return Fraction(repr(number) if isinstance(number, float) else number)


def _write_multiple(schemas: Sequence[JsonObject], low: int, high: int, scale: int) -> str | None:
    """Returns None unless there is a `multipleOf` that llguidance can enforce."""
    if not (steps := [{"multipleOf": s["multipleOf"]} for s in schemas if "multipleOf" in s]):
        return None
    ends = max(low, -_MAX_EXACT * scale) / scale, min(high, _MAX_EXACT * scale) / scale
    kind = "integer" if scale == 1 else "number"
    lexeme = json_lexeme({"type": kind, "minimum": ends[0], "maximum": ends[1], "allOf": steps})
    return None if ByteMatcher.of_lexeme(lexeme).error else lexeme


def _write_scientific(lower: list[Fraction], upper: list[Fraction]) -> list[str]:
    """Positive numbers such as 6.02e23. Only the first and last exponents restrict the digits."""
    low = max([_as_written(sys.float_info.min), *lower])
    high = min([_as_written(sys.float_info.max), *upper])
    if low > high:
        return []
    first, last = (Decimal(repr(float(end))).adjusted() for end in (low, high))
    scale, ways = 10**MAX_FRACTION_DIGITS, []
    for start, end in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
        least = max(scale, math.ceil(low / Fraction(10) ** start * scale))
        most = min(10 * scale - 1, math.floor(high / Fraction(10) ** end * scale))
        if start <= end and least <= most:
            digits = _write_magnitude(least, most, 10 * scale, scale)
            ways.append(f"{digits} /[eE]/ {_write_exponents(start, end)}")
    return ways


def _write_exponents(start: int, end: int) -> str:
    """Python and C write them with two digits or more, and other languages with as few as fit."""
    ways = []
    if end >= 0:
        ways.append(f'"+"? "0"? {_write_magnitude(max(start, 0), end, end + 1, 1)}')
    if start < 0:
        ways.append(f'"-" "0"? {_write_magnitude(max(-end, 1), -start, 1 - start, 1)}')
    return either(ways)


def _write_magnitude(low: int, high: int, largest: int, scale: int) -> str:
    syntax = _WHOLE if scale == 1 else _WHOLE + _FRACTION
    # No exponent can take a number past a bound at zero, as long as it is not far below.
    if scale > 1 and low <= 1 and high == largest:
        return f"(/{syntax}{_EXPONENT}/{' & /[0.]*[1-9].*/' if low else ''})"
    terms = [f"/{syntax}/"]
    if low:
        terms.append(f"/{_at_least(low, scale)}/")
    if high < largest:
        terms.append(f"~/{_above(high, scale)}/")
    return f"({' & '.join(terms)})"


def _at_least(units: int, scale: int) -> str:
    whole, fraction = _digits(units, scale)
    same = rf"{whole}\.{fraction}.*" if fraction else rf"{whole}(\..*)?"
    return f"{_above(units, scale)}|{same}"


def _above(units: int, scale: int) -> str:
    """A number is greater if it is longer, or if the first digit that differs is."""
    whole, fraction = _digits(units, scale)
    wholes = [f"[0-9]{{{len(whole) + 1},}}"]
    wholes += [f"{head}[0-9]{{{len(whole) - at - 1}}}" for at, head in _greater_heads(whole)]
    fractions = [f"{fraction}0*[1-9]", *(head for _, head in _greater_heads(fraction))]
    return rf"({'|'.join(wholes)})(\..*)?|{whole}\.({'|'.join(fractions)}).*"


def _greater_heads(digits: str) -> list[tuple[int, str]]:
    return [(at, f"{digits[:at]}[{int(d) + 1}-9]") for at, d in enumerate(digits) if d != "9"]


def _digits(units: int, scale: int) -> tuple[str, str]:
    whole, fraction = divmod(units, scale)
    return str(whole), f"{fraction:0{MAX_FRACTION_DIGITS}}".rstrip("0")
