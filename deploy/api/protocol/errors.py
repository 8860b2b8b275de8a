"""Errors as OpenAI's clients expect them, and the encoding of JSON and server-sent events."""

import json

from eyrie.cluster.errors import EyrieError, RequestError
from eyrie.deploy.json_values import JsonObject


def error_body(error: EyrieError) -> JsonObject:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def encode(content: JsonObject) -> bytes:
    # ASCII only: some clients take U+2028 and its like for the end of a line.
    return json.dumps(content, separators=(",", ":")).encode()


def sse_event(content: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode(content)
