"""Replies and errors in the shapes that OpenAI's clients expect."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from eyrie.cluster.errors import EyrieError, RequestError
from eyrie.deploy.engine.replies import Logprob, Reply, Token, ToolCall, Usage, join

if TYPE_CHECKING:
    from eyrie.deploy.api.protocol.bodies import GenerationBody

Json = dict[str, Any]

_TOKENS = "return_tokens"  # among the lists, where a completion's logprobs have "tokens" too


def error_body(error: EyrieError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def encode(content: Json) -> bytes:
    # ASCII only: some clients take U+2028 and its like for the end of a line.
    return json.dumps(content, separators=(",", ":")).encode()


class _EncodedLists:
    def __init__(self) -> None:
        self._runs = defaultdict[str, list[bytes]](list)

    def extend(self, lists: dict[str, list[Any]]) -> None:
        for name, entries in lists.items():
            self._runs[name].append(msgspec.json.encode(entries)[1:-1])

    def joined(self) -> Json:
        return {
            name: msgspec.Raw(b"[%b]" % b",".join(filter(None, runs)))
            for name, runs in self._runs.items()
        }


class Formatter:
    """For one request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    logprobs_padding: ClassVar[Json] = {}

    def __init__(self, request_id: str, model: str, body: "GenerationBody") -> None:
        self._body = body
        identifier = f"{self.id_prefix}-{request_id}"
        self._identity: Json = {"id": identifier, "created": int(time.time()), "model": model}

    async def whole(self, pieces: AsyncGenerator[Reply, None]) -> bytes:
        """Tokens are encoded as they come. All at once, they could hold up the loop for seconds."""
        bare, lists = [], defaultdict[int, _EncodedLists](_EncodedLists)
        async with aclosing(pieces):
            async for piece in pieces:
                lists[piece.index].extend(self._lists(piece))
                bare.append(replace(piece, tokens=[]))
        reply = join(bare)
        choices = [
            self._choice(own, self._message(own), lists[own.index].joined())
            for own in (reply, *reply.others)
        ]
        content = {"object": self.whole_object, "choices": choices, "usage": _usage(reply.usage)}
        return msgspec.json.encode(self._identity | content)

    async def events(self, pieces: AsyncGenerator[Reply, None]) -> AsyncGenerator[bytes, None]:
        """Server-sent events. A stream that fails ends with an error, and without [DONE]."""
        options = self._body.stream_options
        chunk = self._identity | {"object": self.chunk_object}
        openings = self._openings()
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    if not _has_news(piece):
                        continue
                    news = self._choice(piece, self._delta(piece), self._lists(piece))
                    choices, openings = [*openings, news], []
                    if options.include_usage:
                        is_wanted = options.continuous_usage_stats
                        chunk["usage"] = _usage(piece.usage) if is_wanted else None
                    yield b"".join(_event(chunk | {"choices": [choice]}) for choice in choices)
        except EyrieError as error:
            yield _event(error_body(error))
            return
        if options.include_usage:
            yield _event(chunk | {"choices": [], "usage": _usage(piece.usage)})
        yield b"data: [DONE]\n\n"

    def _lists(self, piece: Reply) -> dict[str, list[Any]]:
        """All that has an entry for each token."""
        lists = {} if self._body.num_top_logprobs is None else self._logprobs(piece)
        if self._body.return_tokens:
            lists[_TOKENS] = [
                {"id": token.id, "text": token.text, "drafted": token.is_drafted}
                for token in piece.tokens
            ]
        return lists

    def _choice(self, reply: Reply, content: Json, lists: Json) -> Json:
        tokens = {"tokens": lists.pop(_TOKENS)} if _TOKENS in lists else {}
        logprobs = lists | self.logprobs_padding if lists else None
        ending = {"logprobs": logprobs, **tokens, "finish_reason": reply.finish_reason}
        return {"index": reply.index} | content | ending

    def _openings(self) -> list[Json]:
        return []

    def _message(self, reply: Reply) -> Json:
        raise NotImplementedError

    def _delta(self, piece: Reply) -> Json:
        raise NotImplementedError

    def _logprobs(self, reply: Reply) -> Json:
        raise NotImplementedError


class ChatFormatter(Formatter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    logprobs_padding: ClassVar[Json] = {"refusal": None}

    def _openings(self) -> list[Json]:
        """Empty and in order: OpenAI's SDK would count logprobs here twice, and misfile a gap."""
        empty = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [{"index": at, **empty, "finish_reason": None} for at in range(self._body.n)]

    def _message(self, reply: Reply) -> Json:
        content = None if reply.tool_calls and not reply.text else reply.text
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reply.tool_calls:
            message["tool_calls"] = list(map(_call, reply.tool_calls))
        return {"message": message | _reasoning(reply)}

    def _delta(self, piece: Reply) -> Json:
        delta = _reasoning(piece)
        if piece.text or not (piece.reasoning or piece.tool_calls):
            delta["content"] = piece.text
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in piece.tool_calls]
        return {"delta": delta}

    def _logprobs(self, reply: Reply) -> Json:
        def entry(of: Logprob) -> Json:
            return {"token": _spell(of), "logprob": of.logprob, "bytes": list(of.utf8)}

        content = [
            entry(_chosen(token)) | {"top_logprobs": list(map(entry, token.top_logprobs))}
            for token in reply.tokens
        ]
        return {"content": content}


class TextFormatter(Formatter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str, body: "GenerationBody") -> None:
        super().__init__(request_id, model, body)
        self._num_characters = Counter[int]()  # so far, by choice

    def _message(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _delta(self, piece: Reply) -> Json:
        return self._message(piece)

    def _logprobs(self, reply: Reply) -> Json:
        tokens, start = reply.tokens, self._num_characters[reply.index]
        *offsets, end = accumulate((len(token.text) for token in tokens), initial=start)
        self._num_characters[reply.index] = end
        return {
            "tokens": [_spell(_chosen(token)) for token in tokens],
            "token_logprobs": [_chosen(token).logprob for token in tokens],
            "top_logprobs": [
                {_spell(of): of.logprob for of in (*token.top_logprobs, _chosen(token))}
                for token in tokens
            ],
            "text_offset": offsets,
        }


def _has_news(piece: Reply) -> bool:
    return any((piece.text, piece.reasoning, piece.tool_calls, piece.tokens, piece.finish_reason))


def _reasoning(reply: Reply) -> Json:
    """Under both of the names that clients look for."""
    names = ("reasoning_content", "reasoning") if reply.reasoning else ()
    return dict.fromkeys(names, reply.reasoning)


def _call(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _chosen(token: Token) -> Logprob:
    assert token.logprob is not None
    return token.logprob


def _spell(of: Logprob) -> str:
    return of.utf8.decode(errors="backslashreplace")


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_drafts,
            "rejected_prediction_tokens": usage.rejected_drafts,
        },
    }


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % encode(content)
