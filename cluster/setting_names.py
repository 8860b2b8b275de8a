"""Reads the ways in which a setting's name may be written, and tells a slip from another name."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from eyrie.cluster.errors import suggest
from eyrie.cluster.setting_values import is_on, put_at
from eyrie.cluster.vllm_flags import SYNONYMS

_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def field_name(key: object) -> str:
    """`max-num-seqs` is `max_num_seqs`. What follows a dot is a key in JSON, and is kept."""
    name, dot, path = str(key).partition(".")
    return name.replace("-", "_") + dot + path


def with_field_names(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Of two spellings, the last wins."""
    return {field_name(key): value for key, value in values.items()}


def resolve_names(values: Mapping[Any, Any], switches: Collection[str]) -> dict[str, Any]:
    """One value for each setting, from synonyms, `no_` before a switch, and dotted keys."""
    fields: dict[str, Any] = {}
    for key, value in values.items():
        name, *path = field_name(key).split(".")
        if name.startswith("no_") and name[3:] in switches and not path:
            if is_on(value):
                fields[name[3:]] = False
        elif path:
            fields[name] = put_at(fields.get(name), path, _read_leaf(value))
        else:
            fields[SYNONYMS.get(name, name)] = value
    return fields


def _read_leaf(value: object) -> object:
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return json.loads(value)
    return _PYTHON_WORDS.get(value, value)


def suggest_spelling(name: str, known: Iterable[str]) -> str:
    """A "did you mean" ending, only for a slip of one letter.

    Names that merely look alike mean other things: `allowed_headers` is not `allowed_hosts`.
    """
    return suggest(name, [each for each in known if _is_slip(name[:64].lower(), each)])


def _is_slip(typed: str, name: str) -> bool:
    typed_words, words = re.findall("[^-_]+", typed), re.findall("[^-_]+", name)
    typed, name = "".join(typed_words), "".join(words)
    if typed == name or typed in _one_shorter(name) or name in _one_shorter(typed):
        return True
    # A word with another initial is another word, as `cpu` and `gpu` are.
    same_initials = [word[0] for word in typed_words] == [word[0] for word in words]
    return same_initials and not _one_shorter(typed).isdisjoint(_one_shorter(name))


def _one_shorter(text: str) -> set[str]:
    return {text[:at] + text[at + 1 :] for at in range(len(text))}
