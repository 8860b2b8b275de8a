"""A request that has passed every check, and the pieces of reply that its tokens become."""

import asyncio

from eyrie.cluster.scheduler.request import Request, TokenInfo
from eyrie.cluster.scheduler.scheduler import Update
from eyrie.deploy.api.protocol.bodies import ChatBody, CompletionBody
from eyrie.deploy.engine.detokenizer import Detokenizer
from eyrie.deploy.engine.inputs import Admitted, InputProcessor
from eyrie.deploy.engine.replies import Logprob, Reply, Token, Usage
from eyrie.deploy.engine.request_log import RequestStats
from eyrie.deploy.parsers.output_format import OutputConstraints


class Choice:
    def __init__(
        self, index: int, request: Request, detokenizer: Detokenizer, form: OutputConstraints
    ):
        self.index, self.request, self.detokenizer = index, request, detokenizer
        self.parser, self.check = form.parser(), form.check()
        self.has_text = self.has_calls = False


class OutputProcessor:
    """It holds nothing until it is streamed."""

    def __init__(
        self,
        body: ChatBody | CompletionBody,
        admitted: Admitted,
        input_processor: InputProcessor,
        stats: RequestStats,
    ) -> None:
        self.body, self.stats, self._input_processor = body, stats, input_processor
        self.choices = [
            Choice(index, request, self._detokenizer(request, admitted.form), admitted.form)
            for index, request in enumerate(admitted.requests)
        ]
        self._eos_ids = input_processor.eos_token_ids
        self._prompts = admitted.requests[:: body.n]  # a prompt counts once
        self._num_tokens = self._num_accepted = self._num_rejected = 0

    @property
    def usage(self) -> Usage:
        return Usage(
            sum(request.num_prompt_tokens for request in self._prompts),
            self._num_tokens,
            sum(request.num_cached_tokens for request in self._prompts),
            self._num_accepted,
            self._num_rejected,
        )

    def read(self, choice: Choice, update: Update) -> Reply:
        text, spellings = choice.detokenizer.extend(update.token_ids, bool(update.finish_reason))
        reason = "stop" if choice.detokenizer.is_stopped else update.finish_reason
        parts = choice.parser.feed(text, is_last=reason is not None)
        if choice.check:
            choice.check.add(parts)
        choice.has_text |= bool(parts.content or parts.reasoning or parts.tool_calls)
        choice.has_calls |= bool(parts.tool_calls)
        has_ended = reason == "stop" and update.token_ids[len(spellings) - 1] in self._eos_ids

        token_ids = update.token_ids[: len(spellings)]
        notes = [choice.request.notes.popleft() for _ in token_ids]
        self._num_tokens += len(token_ids)
        self._num_accepted += sum(note.is_drafted for note in notes)
        self._num_rejected += sum(note.num_rejected for note in notes)
        wants_tokens = self.body.return_tokens or self.body.num_top_logprobs is not None
        return Reply(
            parts.content,
            token_ids,
            "tool_calls" if choice.has_calls and has_ended else reason,
            self.usage,
            choice.index,
            parts.reasoning,
            parts.tool_calls,
            list(map(self._token, token_ids, spellings, notes)) if wants_tokens else [],
        )

    async def check(self, choice: Choice, last: Reply) -> None:
        """Raises RequestError if the choice's finished JSON breaks its schema."""
        if choice.check:
            await asyncio.to_thread(choice.check.run, last.finish_reason == "length")

    def _detokenizer(self, request: Request, form: OutputConstraints) -> Detokenizer:
        return Detokenizer(
            self._input_processor.prompts.tokenizer,
            self.body.stop,
            silent_ids=request.stop_token_ids,
            preceding_ids=() if self.body.is_chat else request.token_ids,
            markers=form.markers,
            min_tokens=self.body.min_tokens,
            splitter=form.splitter(),
        )

    def _token(self, token_id: int, text: str, note: TokenInfo) -> Token:
        if note.ranking is None:
            return Token(token_id, text, note.is_drafted)
        bytes_of = self._input_processor.vocabulary.bytes_of
        chosen, *top = (Logprob(other, bytes_of(other), value) for other, value in note.ranking)
        return Token(token_id, text, note.is_drafted, chosen, top)
