"""JSON values as requests carry them."""

import re
from typing import Any

JsonObject = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")


def replace_lone_surrogates(value: Any) -> Any:
    """Replace half a surrogate pair with U+FFFD, in every string and key of a JSON value.

    JavaScript leaves one where it cuts an emoji in two. A string that has none is not copied.
    """
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, list | tuple):
        return list(map(replace_lone_surrogates, value))
    if isinstance(value, dict):
        return {replace_lone_surrogates(k): replace_lone_surrogates(v) for k, v in value.items()}
    return value
