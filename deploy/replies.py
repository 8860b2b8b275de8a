"""What a request gets back, before it is put into any wire format."""

from collections.abc import Sequence
from dataclasses import dataclass

from eyrie.cluster.request import FinishReason


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache supplied


@dataclass(frozen=True)
class Reply:
    """A whole answer, or one piece of a stream. Only the last piece has a `finish_reason`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    usage: Usage  # so far


def join(pieces: Sequence[Reply]) -> Reply:
    return Reply(
        "".join(piece.text for piece in pieces),
        [token_id for piece in pieces for token_id in piece.token_ids],
        pieces[-1].finish_reason,
        pieces[-1].usage,
    )
