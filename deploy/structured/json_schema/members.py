"""The grammar of an object's members, which may come in the order that the model prefers.

Required members keep the schema's order, as at OpenAI, where it lets a model explain before it
answers. An optional one may come anywhere among them, so none is lost for coming late.
"""

from collections.abc import Sequence

from eyrie.deploy.structured.json_schema.shapes import Count
from eyrie.deploy.structured.lark import Lark, either, repeat

COMMA = 'gap "," gap'
_NUM_BITS = 64  # in the parameter of a rule


def write_members(
    lark: Lark,
    *,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    others: Sequence[str] = (),
    count: Count,
    closing: str,
    separator: str = COMMA,
) -> str:
    """The grammar after the opening bracket.

    `others` may repeat, after all the required members.
    """
    comma = lark.rule(separator)
    least = max(count.least - len(required), 0)
    most = None if count.most is None else count.most - len(required)
    if most == 0:
        optional = others = ()
    other = lark.rule(either(others)) if others else ""
    end = f"gap {closing}" if closing else '""'
    if optional:
        some = _write_any_order(lark, required, optional, other, Count(least, most), comma, end)
    elif required:
        more = repeat(f"({comma} {other})", least, most) if other else ""
        some = f"{f' {comma} '.join(required)} {more} {end}"
    elif other:
        more = repeat(f"({comma} {other})", max(least - 1, 0), most and most - 1)
        some = f"{other} {more} {end}"
    else:
        return closing
    return some if required or least else either([some, closing or '""'])


def _write_any_order(
    lark: Lark,
    required: Sequence[str],
    optional: Sequence[str],
    other: str,
    count: Count,
    comma: str,
    end: str,
) -> str:
    """A parametric rule, whose parameter is what has been written.

    Its lowest bits count the required members, and the next count the rest. Each further bit is
    one optional member. Those for which no bit is left may repeat.
    """
    count_at = len(required).bit_length() or 1
    flags_at = count_at + (max(count.least, count.most or 0).bit_length() or 1)
    num_required, num_rest = f"[0:{count_at}]", f"[{count_at}:{flags_at}]"
    has_required = f"eq({num_required}, {len(required)})"
    has_room = "true" if count.most is None else f"lt({num_rest}, {count.most})"
    member, counted, after = lark.new_name(), lark.new_name(), lark.new_name()

    ways = [
        f"{each} {after}::incr({num_required}) %if eq({num_required}, {at})"
        for at, each in enumerate(required)
    ]
    for bit, each in enumerate(optional, flags_at):
        if bit < _NUM_BITS:
            ways.append(f"{each} {counted}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})")
        else:
            ways.append(f"{each} {counted}::_ %if {has_room}")
    if other:
        ways.append(f"{other} {counted}::_ %if and({has_required}, {has_room})")
    if not other and (flags_end := flags_at + len(optional)) <= _NUM_BITS:
        has_room = f"and({has_room}, not(is_ones([{flags_at}:{flags_end}])))"
    lark.define(f"{member}::_", "\n | ".join(ways))
    # Given one alternative here, llguidance 1.9 would inline the rule and lose the increment.
    lark.define(
        f"{counted}::_",
        f"{after}::incr({num_rest}) %if not(is_ones({num_rest}))\n"
        f" | {after}::_ %if is_ones({num_rest})",
    )
    lark.define(
        f"{after}::_",
        f"{comma} {member}::_ %if or(not({has_required}), {has_room})\n"
        f" | {end} %if and({has_required}, ge({num_rest}, {count.least}))",
    )
    return f"{member}::0"
