"""Errors as Anthropic's clients expect them, and the named events of its streams."""

from eyrie.cluster.errors import EyrieError, RequestError
from eyrie.deploy.api.protocol.errors import sse_event
from eyrie.deploy.json_values import JsonObject

MESSAGES_PATH = "/v1/messages"

_TYPE_OF_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# A request is checked as a chat request, so a refusal has OpenAI's name for the field.
_FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith(f"{MESSAGES_PATH}/")


def anthropic_error_body(error: EyrieError) -> JsonObject:
    default = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _TYPE_OF_STATUS.get(error.status, default)
    return {"type": "error", "error": {"type": kind, "message": _describe(error)}}


def anthropic_event(content: JsonObject) -> bytes:
    """Anthropic's SDK skips an event that has no name."""
    return f"event: {content['type']}\n".encode() + sse_event(content)


def _describe(error: EyrieError) -> str:
    if not isinstance(error, RequestError):
        return str(error)
    if error.code == "context_length_exceeded":
        return f"prompt is too long. {error}"  # these errors have no code, so clients match words
    field = (error.param or "").partition(".")[0]
    return str(error).replace(field, _FIELD_NAMES.get(field, field), 1)
