"""What Anthropic's content blocks need before they are read as the parts of a chat message.

`protocol.sdk_parts` knows their shapes. But it takes any JSON for a tool's result, where this API
has only blocks, and it passes over the options of a block.
"""

from eyrie.cluster.errors import RequestError
from eyrie.deploy.json_values import JsonObject

_RESULT_BLOCKS = "text", "image", "document"
_MESSAGE_BLOCKS = *_RESULT_BLOCKS, "thinking", "redacted_thinking", "tool_use", "tool_result"
_FAILED = "Error:"  # chat templates have no field that marks a call as failed


def prepare_messages(messages: object) -> object:
    """A value of the wrong shape is left for the chat message's own validation to refuse."""
    if not isinstance(messages, list):
        return messages
    return [
        _prepare_content(each, f"messages.{at}", _MESSAGE_BLOCKS)
        if isinstance(each, dict)
        else each
        for at, each in enumerate(messages)
    ]


def _prepare_content(owner: JsonObject, place: str, kinds: tuple[str, ...]) -> JsonObject:
    """`owner` is a message or a tool's result."""
    content = owner.get("content")
    if isinstance(content, str | None):
        return owner
    if not isinstance(content, list):
        raise RequestError(f"{place}.content: must be a string or a list of blocks")
    blocks = [_prepare(block, f"{place}.content.{at}", kinds) for at, block in enumerate(content)]
    return owner | {"content": blocks}


def _prepare(block: object, place: str, kinds: tuple[str, ...]) -> JsonObject:
    if not (isinstance(block, dict) and isinstance(kind := block.get("type"), str)):
        raise RequestError(f"{place}: a block must be an object with a type, such as 'text'")
    if kind not in kinds:
        raise RequestError(
            f"{place}: a block of type {kind[:64]!r} is not supported here; "
            f"the types are {', '.join(kinds)}"
        )
    if block.get("transformations") == {"oversized_image": "error"}:
        raise RequestError(
            f"{place}: oversized_image cannot be 'error', since the model's processor "
            "resizes images; leave it out"
        )
    if kind == "tool_result":
        return _mark_failure(_prepare_content(block, place, _RESULT_BLOCKS))
    return block


def _mark_failure(result: JsonObject) -> JsonObject:
    if not (result.get("is_error") or result.get("status") == "failed"):
        return result
    content = result.get("content") or []
    return result | {"content": [_FAILED, *([content] if isinstance(content, str) else content)]}
