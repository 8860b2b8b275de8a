"""Parses a request's body. HTTP and the handle both do it here, so both get the same checks."""

import json
from collections.abc import Collection
from typing import Any, ClassVar, Self, TypeVar

from pydantic import ConfigDict, Field, ValidationError, model_validator

from eyrie.cluster.errors import RequestError, describe_invalid, locate_invalid
from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.api.protocol.other_fields import check_other_fields
from eyrie.deploy.json_values import replace_lone_surrogates

MAX_JSON_VALUES = 1 << 20


class Body(RequestModel):
    """`check_other_fields` decides on a field that is not declared."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    inert_fields: ClassVar[Collection[str]] = ()  # they cannot change this route's answer

    model: str | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    @classmethod
    def parse(cls, body: bytes | dict[str, Any]) -> Self:
        try:
            if isinstance(body, dict):
                return cls.model_validate(replace_lone_surrogates(body))
            return cls._parse_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise RequestError(describe_invalid(error), param=locate_invalid(error)) from None
        except RecursionError:
            raise RequestError("the body is nested too deeply") from None

    @classmethod
    def _parse_json(cls, body: bytes) -> Self:
        """pydantic's parser copies the least, but only Python's reads a lone surrogate."""
        _limit_values(body)
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            if error.errors(include_input=False)[0]["type"] != "json_invalid":
                raise
            try:
                fields = json.loads(body)
            except ValueError:
                raise error from None
        return cls.model_validate(replace_lone_surrogates(fields))

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        check_other_fields(self.model_extra or {}, self.inert_fields)
        return self


BodyT = TypeVar("BodyT", bound=Body)


def _limit_values(body: bytes) -> None:
    """A small value takes dozens of times its bytes once parsed, so count the values first."""
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
        raise RequestError(f"the body has more than {MAX_JSON_VALUES:,} commas and brackets", 413)
