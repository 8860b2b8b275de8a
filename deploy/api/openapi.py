"""The OpenAPI document. Routes read their own bodies, so FastAPI cannot see what those are."""

from collections.abc import Mapping
from typing import Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from eyrie.deploy.api.protocol.anthropic_errors import is_anthropic
from eyrie.deploy.api.protocol.parsing import Body
from eyrie.deploy.json_values import JsonObject

_SCHEMAS = "#/components/schemas/{model}"


class Fault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Fault


class AnthropicFault(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicFault


def describe(app: FastAPI, bodies: Mapping[str, type[Body]], has_key: bool) -> JsonObject:
    """`bodies` maps each path to the model of the body that is posted to it."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    kinds: list[type[BaseModel]] = [*bodies.values(), Error, AnthropicError]
    _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_SCHEMAS)
    document["components"] = {"schemas": schemas["$defs"]}
    for path, kind in bodies.items():
        document["paths"][path]["post"]["requestBody"] = {"required": True} | _content(kind)
    for path, operations in document["paths"].items():
        error = AnthropicError if is_anthropic(path) else Error
        for operation in operations.values():
            failure = {"description": "A refusal or a failure"} | _content(error)
            operation["responses"] = {"200": operation["responses"]["200"], "default": failure}
    if has_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        document["paths"]["/health"]["get"]["security"] = []
    return document


def _content(kind: type[BaseModel]) -> JsonObject:
    schema = {"$ref": _SCHEMAS.format(model=kind.__name__)}
    return {"content": {"application/json": {"schema": schema}}}
