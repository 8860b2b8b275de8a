"""What every route does with a field that its body does not declare."""

import logging
from collections.abc import Collection, Mapping
from difflib import get_close_matches

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.protocol.known_fields import INERT, NEUTRAL_VALUES
from eyrie.deploy.api.protocol.messages import describe_unsupported

logger = logging.getLogger(__name__)

MAX_UNKNOWN = 32  # in one body, since each is compared with every known name
MAX_LOGGED = 256

_KNOWN = {*INERT, *NEUTRAL_VALUES}
_logged: set[str] = set()


def check_other_fields(fields: Mapping[str, object], inert: Collection[str]) -> None:
    """Refuses those that could change the answer. `inert` has more that cannot, on this route."""
    unknown = [name for name in fields if name not in _KNOWN]
    if len(unknown) > MAX_UNKNOWN:
        raise RequestError(f"the body has {len(unknown)} unknown fields, of {MAX_UNKNOWN} allowed")
    for name in unknown:
        _refuse_a_near_miss(name[:64])
    for name, value in fields.items():
        if name in INERT or name in inert or name not in _KNOWN:
            note_ignored("field", name)
        elif value not in NEUTRAL_VALUES[name]:
            raise RequestError(describe_unsupported(name), param=name)


def note_ignored(kind: str, name: str) -> None:
    """Logs each name once, and only the first `MAX_LOGGED`."""
    subject = f"the {kind} {name[:64]!a}"
    if subject not in _logged and len(_logged) < MAX_LOGGED:
        _logged.add(subject)
        level = logging.INFO if name in _KNOWN else logging.WARNING
        logger.log(level, "Ignoring %s, in this request and in later ones", subject)


def _refuse_a_near_miss(name: str) -> None:
    for nearest in get_close_matches(name.lower(), _KNOWN, n=1, cutoff=0.8):
        raise RequestError(f"{describe_unsupported(name)}; did you mean {nearest!r}?", param=name)
