"""What a request gets back, before it is put into any wire format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Usage:
    """Of all of a request's choices together."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    # How many drafts are made goes by the clock, so equal replies may differ in these.
    accepted_drafts: int = field(default=0, compare=False)
    rejected_drafts: int = field(default=0, compare=False)


@dataclass(frozen=True)
class ToolCall:
    """In a stream, a call's first piece has its `id` and `name`, and the rest add `arguments`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


@dataclass(frozen=True)
class Logprob:
    token_id: int
    utf8: bytes  # which may be only part of a character
    logprob: float


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # the characters that it completes
    is_drafted: bool = field(compare=False)  # the drafter foresaw it
    logprob: Logprob | None = None
    top_logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class Reply:
    """A whole answer, or one piece of a stream. A choice's last piece has a `finish_reason`."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    usage: Usage  # so far
    index: int = 0  # of the choice
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # with `logprobs` or `return_tokens`
    others: list["Reply"] = field(default_factory=list)  # a whole answer's choices after the first


def join(pieces: Sequence[Reply]) -> Reply:
    by_choice: dict[int, list[Reply]] = {}
    for piece in pieces:
        by_choice.setdefault(piece.index, []).append(piece)
    first, *others = (_join_choice(own, pieces[-1].usage) for _, own in sorted(by_choice.items()))
    return replace(first, others=others)


def _join_choice(pieces: Sequence[Reply], usage: Usage) -> Reply:
    return Reply(
        "".join(piece.text for piece in pieces),
        [token_id for piece in pieces for token_id in piece.token_ids],
        pieces[-1].finish_reason,
        usage,
        pieces[-1].index,
        "".join(piece.reasoning for piece in pieces),
        join_calls(call for piece in pieces for call in piece.tool_calls),
        [token for piece in pieces for token in piece.tokens],
    )


def join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for piece in pieces:
        if begun := calls.get(piece.index):
            piece = replace(begun, arguments=begun.arguments + piece.arguments)
        calls[piece.index] = piece
    return list(calls.values())
