"""JSON schemas that are past a limit, or would take a grammar compiler far too long."""

from contextlib import suppress

from eyrie.cluster.errors import RequestError
from tests.kit.output_formats import TEMPLATES, Answer, closed, json_format, tool

STRING = {"type": "string"}


def chain(length, link, end=STRING):
    """Definitions of which each refers to the next."""
    defs = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": defs | {str(length): end}}


def many(count, schema=STRING, prefix="p"):
    return {"type": "object", "properties": {f"{prefix}{n}": schema for n in range(count)}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else STRING


def forks(count):
    return [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(count)]


def spelt_many_ways(name):
    for n in range(100):
        yield "".join(f"%{ord(c):x}" if n >> at & 1 else c for at, c in enumerate(name))


OVER_A_LIMIT = {
    "64 levels deep": nested(64),
    "20,000 values in": {"enum": [""] * 20_001},
    "500,000 characters": {"description": "x" * 500_001},
    "120,000 characters": {"enum": [f"{n:1000}" for n in range(121)]},
    "5,000 properties": many(6, many(1000)),
    "1,000 properties": many(1001),
    "1,000 properties, items or alternatives": {"enum": [{"n": n} for n in range(1001)]},
    "500 different objects": chain(600, lambda ref: closed(a=ref)),
    "10,000 characters in one name": {"const": "a" * 10_001},
}
# The grammar leaves out what would cost too much, and the finished JSON is checked instead.
TOO_COSTLY_TO_ENFORCE = [
    {"allOf": [{"required": list(many(900)["properties"])}, *forks(13)]},
    many(2, {"pattern": "a?" * 2501}),
    {"pattern": "^((a{100}){100}b){100}$"},
    {"pattern": "^a*$", "minLength": 10**9},
    {"pattern": r"\p{L}" * 33},
    {"patternProperties": {f"^{n}x": {} for n in range(33)}},
    closed(**{f"p{n}": {"minItems": 2**50 + n, "maxItems": 2**52 + n} for n in range(400)}),
]


def costly_requests():
    aliases = {ref: {"$ref": f"#/$defs/{ref}"} for ref in spelt_many_ways("abcdefg")}
    schemas = [
        *OVER_A_LIMIT.values(),
        *TOO_COSTLY_TO_ENFORCE,
        chain(5000, lambda ref: ref),
        chain(40, lambda ref: closed(a=ref, b=ref)),
        chain(40, lambda ref: {"allOf": [ref, ref]}),
        chain(40, lambda ref: {"allOf": [closed(a=ref, b=ref)] * 2}),
        chain(40, lambda ref: {"anyOf": [ref | {"minimum": 1}, ref | {"maximum": 5}]}),
        closed(**aliases) | {"$defs": {"abcdefg": many(500)}},
        *({key: 10**9} for key in ("minItems", "maxItems", "maxLength", "maxProperties")),
        *({"pattern": each} for each in ("^(a|b)*a(a|b){200}$", r"^(\w{1,99}\s?){1,99}$")),
        {"type": "integer", "multipleOf": 999_999_937, "minimum": 5},
    ]
    yield from ({"response_format": json_format(schema)} for schema in schemas)
    shared = many(500, {"$ref": "#/$defs/big"}) | {"$defs": {"big": many(500)}}
    yield {"template": TEMPLATES["pythonic"], "tools": [tool("f", shared)]}
    tools = [tool(f"f{n}", many(3, prefix=f"p{n}_"), strict=True) for n in range(256)]
    yield {"template": TEMPLATES["llama"], "tools": tools}


def compile_or_refuse(fields):
    with suppress(RequestError):
        Answer(**fields).guide()
