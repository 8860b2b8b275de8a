"""Formats the engine's outputs as OpenAI's response bodies and server-sent events."""

import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar

import msgspec

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.api.protocol.errors import error_body, sse_event
from eyrie.deploy.api.protocol.generation import StreamOptions
from eyrie.deploy.engine.replies import ChoiceOutput, Logprob, Reply, Token, Usage, join
from eyrie.deploy.engine.request import GenerationParams
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.parsers.events import ToolCall

_TOKENS = "return_tokens"  # the key differs from "tokens", which a completion's logprobs also have


class _EncodedLists:
    def __init__(self) -> None:
        self._runs = defaultdict[str, list[bytes]](list)

    def extend(self, lists: dict[str, list[Any]]) -> None:
        for name, entries in lists.items():
            self._runs[name].append(msgspec.json.encode(entries)[1:-1])

    def joined(self) -> JsonObject:
        return {
            name: msgspec.Raw(b"[%b]" % b",".join(filter(None, runs)))
            for name, runs in self._runs.items()
        }


class Formatter:
    """Formats the outputs of one request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    logprobs_padding: ClassVar[JsonObject] = {}
    has_one_prompt: ClassVar[bool]  # so its logprobs stand beside the choices, and not in each

    def __init__(self, request_id: str, model: str, params: GenerationParams) -> None:
        self._params = params
        identifier = f"{self.id_prefix}-{request_id}"
        self._identity: JsonObject = {"id": identifier, "created": int(time.time()), "model": model}

    async def complete_body(self, outputs: AsyncGenerator[ChoiceOutput, None]) -> bytes:
        """Tokens are encoded as they come.

        Encoding all at once could block the loop for seconds.
        """
        parts, lists = [], defaultdict[int, _EncodedLists](_EncodedLists)
        async with aclosing(outputs):
            async for output in outputs:
                part = Reply.of(output)
                lists[part.index].extend(self._lists(part))
                parts.append(replace(part, tokens=[]))
        reply = join(parts)
        choices = [
            self._choice(own, self._message(own), lists[own.index].joined())
            for own in (reply, *reply.others)
        ]
        content = {"object": self.whole_object, "choices": choices, "usage": _usage(reply.usage)}
        return msgspec.json.encode(self._identity | content | self._beside_choices(reply))

    async def events(
        self, outputs: AsyncGenerator[ChoiceOutput, None], options: StreamOptions
    ) -> AsyncGenerator[bytes, None]:
        """Server-sent events. A stream that fails ends with an error, and without [DONE]."""
        chunk = self._identity | {"object": self.chunk_object}
        openings = self._openings()
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    part = Reply.of(output)
                    if not _has_content(part):
                        continue
                    changed = self._choice(part, self._delta(part), self._lists(part))
                    choices, openings = [*openings, changed], []
                    if options.include_usage:
                        is_wanted = options.continuous_usage_stats
                        chunk["usage"] = _usage(part.usage) if is_wanted else None
                    events = [chunk | {"choices": [choice]} for choice in choices]
                    events[-1] |= self._beside_choices(part)
                    yield b"".join(map(sse_event, events))
        except EyrieError as error:
            yield sse_event(error_body(error))
            return
        if options.include_usage:
            yield sse_event(chunk | {"choices": [], "usage": _usage(part.usage)})
        yield b"data: [DONE]\n\n"

    def _lists(self, part: Reply) -> dict[str, list[Any]]:
        """The response's lists that have an entry for each token."""
        lists = {} if self._params.num_top_logprobs is None else self._logprobs(part)
        if self._params.return_tokens:
            lists[_TOKENS] = [
                {"id": token.id, "text": token.text, "drafted": token.is_drafted}
                for token in part.tokens
            ]
        return lists

    def _choice(self, reply: Reply, content: JsonObject, lists: JsonObject) -> JsonObject:
        tokens = {"tokens": lists.pop(_TOKENS)} if _TOKENS in lists else {}
        logprobs = lists | self.logprobs_padding if lists else None
        ending = {"logprobs": logprobs, **tokens, "finish_reason": reply.finish_reason}
        of_prompt = {} if self.has_one_prompt else _prompt_logprobs(reply)
        return {"index": reply.index} | content | ending | of_prompt

    def _beside_choices(self, reply: Reply) -> JsonObject:
        return _prompt_logprobs(reply) if self.has_one_prompt else {}

    def _openings(self) -> list[JsonObject]:
        return []

    def _message(self, reply: Reply) -> JsonObject:
        raise NotImplementedError

    def _delta(self, part: Reply) -> JsonObject:
        raise NotImplementedError

    def _logprobs(self, reply: Reply) -> JsonObject:
        raise NotImplementedError


class ChatFormatter(Formatter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    logprobs_padding: ClassVar[JsonObject] = {"refusal": None}
    has_one_prompt = True

    def _openings(self) -> list[JsonObject]:
        """An empty first chunk for each choice, in order.

        OpenAI's SDK would count logprobs in a first chunk twice, and misplaces choices that skip an
        index.
        """
        empty = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [{"index": at, **empty, "finish_reason": None} for at in range(self._params.n)]

    def _message(self, reply: Reply) -> JsonObject:
        content = None if reply.tool_calls and not reply.text else reply.text
        message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
        if reply.tool_calls:
            message["tool_calls"] = list(map(_call, reply.tool_calls))
        return {"message": message | _reasoning(reply)}

    def _delta(self, part: Reply) -> JsonObject:
        delta = _reasoning(part)
        if part.text or not (part.reasoning or part.tool_calls):
            delta["content"] = part.text
        if part.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in part.tool_calls]
        return {"delta": delta}

    def _logprobs(self, reply: Reply) -> JsonObject:
        def entry(logprob: Logprob) -> JsonObject:
            return {
                "token": logprob.text,
                "logprob": logprob.logprob,
                "bytes": list(logprob.utf8),
            }

        content = [
            entry(_chosen(token)) | {"top_logprobs": list(map(entry, token.top_logprobs))}
            for token in reply.tokens
        ]
        return {"content": content}


class TextFormatter(Formatter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    has_one_prompt = False

    def __init__(self, request_id: str, model: str, params: GenerationParams) -> None:
        super().__init__(request_id, model, params)
        self._num_characters = Counter[int]()  # so far, by choice

    def _message(self, reply: Reply) -> JsonObject:
        return {"text": reply.text}

    def _delta(self, part: Reply) -> JsonObject:
        return self._message(part)

    def _logprobs(self, reply: Reply) -> JsonObject:
        tokens, start = reply.tokens, self._num_characters[reply.index]
        *offsets, end = accumulate((len(token.text) for token in tokens), initial=start)
        self._num_characters[reply.index] = end
        return {
            # Only an echoed prompt's first token has no logprob.
            "tokens": [t.logprob.text if t.logprob else t.text for t in tokens],
            "token_logprobs": [token.logprob and token.logprob.logprob for token in tokens],
            "top_logprobs": [
                token.logprob
                and {
                    logprob.text: logprob.logprob
                    for logprob in (*token.top_logprobs, token.logprob)
                }
                for token in tokens
            ],
            "text_offset": offsets,
        }


def _has_content(part: Reply) -> bool:
    texts = part.text, part.reasoning, part.tool_calls
    return any((*texts, part.tokens, part.prompt_logprobs, part.finish_reason))


def _prompt_logprobs(reply: Reply) -> JsonObject:
    logprobs = reply.prompt_logprobs
    return {"prompt_logprobs": msgspec.to_builtins(logprobs)} if logprobs else {}


def _reasoning(reply: Reply) -> JsonObject:
    """The reasoning, under both of the names that clients look for."""
    names = ("reasoning_content", "reasoning") if reply.reasoning else ()
    return dict.fromkeys(names, reply.reasoning)


def _call(call: ToolCall) -> JsonObject:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _chosen(token: Token) -> Logprob:
    assert token.logprob is not None
    return token.logprob


def _usage(usage: Usage) -> JsonObject:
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
