"""Replies and errors in the shapes that OpenAI's clients expect."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.replies import Reply, Usage

Json = dict[str, Any]


def error_body(error: EyrieError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": None}}


class Formatter:
    """For one request to /v1/chat/completions or, if not `is_chat`, to /v1/completions."""

    def __init__(self, request_id: str, model: str, is_chat: bool) -> None:
        self._is_chat = is_chat
        self._identity: Json = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{request_id}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, reply: Reply) -> Json:
        choice = self._choice(reply, "message", is_first=True)
        return self._identity | {"choices": [choice], "usage": _usage(reply.usage)}

    async def events(
        self, pieces: AsyncGenerator[Reply, None], include_usage: bool
    ) -> AsyncGenerator[bytes, None]:
        """Server-sent events. A stream that fails ends with an error, and without [DONE]."""
        chunk = self._identity | ({"object": "chat.completion.chunk"} if self._is_chat else {})
        chunk |= {"usage": None} if include_usage else {}
        is_first = True
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    if piece.text or piece.finish_reason:
                        yield _event(chunk | {"choices": [self._choice(piece, "delta", is_first)]})
                        is_first = False
        except EyrieError as error:
            yield _event(error_body(error))
            return
        if include_usage:
            yield _event(chunk | {"choices": [], "usage": _usage(piece.usage)})
        yield b"data: [DONE]\n\n"

    def _choice(self, reply: Reply, chat_key: str, is_first: bool) -> Json:
        message = ({"role": "assistant"} if is_first else {}) | {"content": reply.text}
        content: Json = {chat_key: message} if self._is_chat else {"text": reply.text}
        return {"index": 0, **content, "logprobs": None, "finish_reason": reply.finish_reason}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _event(content: Json) -> bytes:
    # ASCII only: some clients take U+2028 and its like for the end of a line.
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n".encode()
