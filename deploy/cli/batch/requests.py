"""The units of a batch: a request that can be sent, and one that cannot."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

ID_PREFIX = "eyrie-"

CustomId = str | int


@dataclass(frozen=True)
class BatchRequest:
    custom_id: CustomId
    route: str
    body: bytes

    @cached_property
    def id(self) -> str:
        """Its result's id. It is a digest, so that a later run sees whether the request changed."""
        return _digest([self.custom_id, self.route], self.body)


@dataclass(frozen=True)
class InvalidRequest:
    custom_id: CustomId | None
    code: str
    message: str

    @property
    def id(self) -> str:
        return _digest([self.custom_id, self.message])


@dataclass(frozen=True)
class Entry:
    """A line or a file of the input. A file is not read until `load` is called."""

    custom_id: CustomId | None
    load: Callable[[], BatchRequest | InvalidRequest]


def _digest(names: list[CustomId | None], body: bytes = b"") -> str:
    digest = hashlib.sha256(json.dumps(names).encode())
    digest.update(body)
    return ID_PREFIX + digest.hexdigest()[:32]
