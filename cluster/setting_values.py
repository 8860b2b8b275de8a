"""Reads a setting's value from the text that a flag or a YAML file gives."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt


def read_json(value: object) -> object:
    """Flags and Serve's `key=value` arguments arrive as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(
            f"this is not JSON ({error}); in a shell, put it in single quotes"
        ) from None


def is_on(value: object) -> bool:
    return str(value).lower() == "true"


def split_commas(value: object) -> object:
    return str(value).strip("[] ").split(",") if isinstance(value, str | int) else value


def read_pairs(value: object) -> object:
    """Read JSON, or vLLM's older spelling: image=4,video=0."""
    if not isinstance(value, str) or "=" not in value:
        return read_json(value)
    pairs = (pair.partition("=") for pair in value.split(",") if pair.strip())
    return {name.strip(): number.strip() for name, _, number in pairs}


def put_at(holder: object, path: list[str], value: object) -> object:
    """A copy of a JSON object, or of its text, with `value` at `path`.

    Anything else is returned as it is, for validation to refuse.
    """
    if not path:
        return value
    with suppress(ValueError):
        members = {} if holder is None else read_pairs(holder)
        if isinstance(members, dict):
            return members | {path[0]: put_at(members.get(path[0]), path[1:], value)}
    return holder


def read_names(value: object) -> object:
    """Read a JSON list, or names with commas between them."""
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return [name.strip() for name in value.split(",")]
    return read_json(value)


def read_served_names(value: object) -> object:
    names = value if isinstance(value, list) else [value]
    if value is not None and not (names and all(isinstance(n, str) and n for n in names)):
        raise ValueError("give a name or a list of names, and none that is empty")
    return names[0] if len(names) == 1 else names


def read_lora_modules(value: object) -> object:
    """Read adapters as NAME=PATH or as JSON objects: one, or a list of them."""

    def read(module: object) -> object:
        if not isinstance(module, str) or module.lstrip().startswith(("{", "[")):
            return read_json(module)
        name, equals, path = module.partition("=")
        if not equals:
            raise ValueError(f"{module!r:.200} is not NAME=PATH; if it is MODEL, put it first")
        return {"name": name, "path": path}

    modules = value if isinstance(value, list) else read(value)
    return list(map(read, modules)) if isinstance(modules, list) else [modules]


def read_size(value: object) -> object:
    """As in vLLM, 8k is 8,000 and 8K is 8,192, and likewise with m, g and t."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", str(value).strip())):
        return value
    number, unit = match.groups()
    base = 1000 if unit.islower() else 1024
    return int(Fraction(number) * base ** ("kmgt".index(unit.lower()) + 1))


def read_length(value: object) -> object:
    """vLLM's `auto`, or -1, asks for the most that fits, which is the default here."""
    return None if str(value).lower() in ("auto", "-1") else read_size(value)


def with_synonyms(synonyms: Mapping[str, str]) -> BeforeValidator:
    """Read a choice in either case, and by its other names."""
    return BeforeValidator(
        lambda value: synonyms.get(value.lower(), value.lower()) if type(value) is str else value
    )


def without_kernel(name: object) -> object:
    """vLLM's names for a method may also name its kernel, as `awq_marlin` does."""
    return re.sub("^fbgemm_|_marlin$|_fp4$", "", name.lower()) if isinstance(name, str) else name


def off_is(choice: str) -> BeforeValidator:
    """Read any word for "off" as `choice`. YAML turns a bare `off` or `no` into False."""
    words = "off", "no", "none", "false"
    return BeforeValidator(
        lambda value: choice if value is not None and str(value).lower() in words else value
    )


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def read_template(source: object) -> object:
    """Returns a template's text. A file is read now, since a replica's node may lack it."""
    if not isinstance(source, str | Path):
        return source
    if isinstance(source, str) and is_jinja(source):
        return source.lstrip("\ufeff")
    name = repr(str(source)[:300])
    try:
        content = Path(source).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except (OSError, RuntimeError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        way_out = "give a Jinja file, or its text"
        if Path(source).parent.name == "examples":
            way_out = "if it is one of vLLM's examples, leave the flag out to use the model's own"
        raise ValueError(f"cannot read {name}: {reason}; {way_out}") from None
    with suppress(ValueError, LookupError, TypeError):
        text = json.loads(text)["chat_template"]  # the form of a checkpoint's chat_template.json
    if not (isinstance(text, str) and is_jinja(text)):
        raise ValueError(f"{name} holds no Jinja template")
    return text


Name = Annotated[str, Field(min_length=1)]
Size = Annotated[PositiveInt, BeforeValidator(read_size)]
DraftLength = Annotated[int, Field(ge=0, le=16)]
