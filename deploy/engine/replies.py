"""What a request gets back, in terms that belong to no API."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from eyrie.deploy.parsers.events import Event, ReasoningDelta, TextDelta, ToolCall, join_calls


@dataclass(frozen=True)
class Usage:
    """The token counts of all of a request's choices together."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    # The draft length depends on timing, so equal replies may differ in these.
    accepted_drafts: int = field(default=0, compare=False)
    rejected_drafts: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Logprob:
    token_id: int
    utf8: bytes  # this may be only part of a character
    logprob: float

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="backslashreplace")


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # the characters that it completes
    is_drafted: bool = field(compare=False)  # it was an accepted draft
    logprob: Logprob | None = None
    top_logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class RankedLogprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


# For each token of a prompt, it and the likeliest in its place, by id. Nothing predicts the first.
PromptLogprobs = list[dict[int, RankedLogprob] | None]
ChoiceFinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ChoiceOutput:
    """One item of the engine's stream: what one choice has added since its last item."""

    index: int
    events: list[Event]
    token_ids: list[int]
    tokens: list[Token]  # only if the request asked for logprobs or tokens
    finish_reason: ChoiceFinishReason | None
    usage: Usage  # so far
    stop_string: str | None = None  # the one that ended the choice
    prompt_logprobs: PromptLogprobs | None = None  # in the choice's first item


@dataclass(frozen=True)
class Reply:
    """A whole reply, or one chunk of a stream. A choice's last chunk has a `finish_reason`."""

    text: str
    token_ids: list[int]
    finish_reason: ChoiceFinishReason | None
    usage: Usage  # so far
    index: int = 0  # of the choice
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # with `logprobs` or `return_tokens`
    others: list["Reply"] = field(default_factory=list)  # a whole reply's choices after the first
    prompt_logprobs: PromptLogprobs | None = None  # in a stream, only the first chunk has them

    @classmethod
    def of(cls, output: ChoiceOutput) -> Self:
        return cls(
            "".join(event.text for event in output.events if isinstance(event, TextDelta)),
            output.token_ids,
            output.finish_reason,
            output.usage,
            output.index,
            "".join(event.text for event in output.events if isinstance(event, ReasoningDelta)),
            [event for event in output.events if isinstance(event, ToolCall)],
            output.tokens,
            prompt_logprobs=output.prompt_logprobs,
        )


def join(chunks: Sequence[Reply]) -> Reply:
    by_choice: dict[int, list[Reply]] = {}
    for chunk in chunks:
        by_choice.setdefault(chunk.index, []).append(chunk)
    first, *others = (_join_choice(own, chunks[-1].usage) for _, own in sorted(by_choice.items()))
    return replace(first, others=others)


def _join_choice(chunks: Sequence[Reply], usage: Usage) -> Reply:
    return Reply(
        "".join(chunk.text for chunk in chunks),
        [token_id for chunk in chunks for token_id in chunk.token_ids],
        chunks[-1].finish_reason,
        usage,
        chunks[-1].index,
        "".join(chunk.reasoning for chunk in chunks),
        join_calls(call for chunk in chunks for call in chunk.tool_calls),
        [token for chunk in chunks for token in chunk.tokens],
        prompt_logprobs=chunks[0].prompt_logprobs,
    )
