"""The log's `name=value` lines, which the replicas and Serve's proxies both write."""

import json
import logging
import re
import sys
from collections.abc import Mapping

from eyrie.cluster.errors import EyrieError, RequestError

_MAX_VALUE_LENGTH = 256
_BARE = re.compile(r"[\w./:-]+", re.ASCII)
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|.)*?(?:\1|$)""", re.DOTALL)
# A colon after the first word only ends the name of a field.
_BEFORE_CAUSE = re.compile(r"\S*.*?(?=: |$)", re.DOTALL)
_ABOUT_HEADERS = (401, 403)


def log_to_stdout(level: str) -> None:
    """Ray copies stdout to the process's log file, and to the program that deployed the app."""
    handler, ours = logging.StreamHandler(sys.stdout), logging.getLogger("eyrie")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    ours.addHandler(handler)
    ours.setLevel(level.upper())
    ours.propagate = False


def format_line(fields: Mapping[str, object]) -> str:
    """Empty values are left out. No value can begin another field, or another line."""
    return " ".join(f"{name}={_quote(str(value))}" for name, value in fields.items() if value != "")


def explain(error: EyrieError) -> dict[str, str]:
    """The fields that say why a request failed, without any of its text.

    A message holds a request's text only between quotes, or in a library's words after a colon.
    """
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    reason = str(error)[: 4 * _MAX_VALUE_LENGTH]
    if error.status not in _ABOUT_HEADERS:
        reason = _BEFORE_CAUSE.findall(_QUOTED.sub("'...'", reason))[0]
    return {"code": code or "", "param": param or "", "reason": reason}


def _quote(text: str) -> str:
    text = text[:_MAX_VALUE_LENGTH]
    return text if _BARE.fullmatch(text) else json.dumps(text)
