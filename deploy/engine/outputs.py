"""Turns the coordinator's token ids into text, reasoning and tool calls."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat

from eyrie.cluster.engine_messages import RequestOutput, TokenInfo
from eyrie.cluster.messages import RankedLogprobs, TopLogprobs
from eyrie.deploy.chat.conversation import Conversation
from eyrie.deploy.engine.detokenizer import Detokenizer
from eyrie.deploy.engine.inputs import InputProcessor, ProcessedInput
from eyrie.deploy.engine.replies import (
    ChoiceOutput,
    Logprob,
    PromptLogprobs,
    RankedLogprob,
    Token,
    Usage,
)
from eyrie.deploy.engine.request import GenerateRequest
from eyrie.deploy.engine.request_stats import RequestStats
from eyrie.deploy.parsers.events import TextDelta, ToolCall
from eyrie.deploy.parsers.output_parser import OutputParser
from eyrie.deploy.parsers.schema_check import SchemaCheck


@dataclass
class _Choice:
    index: int
    detokenizer: Detokenizer
    parser: OutputParser
    check: SchemaCheck | None
    num_cached_tokens: int = 0
    has_echoed: bool = False
    has_events: bool = False
    has_calls: bool = False
    is_finished: bool = False


class OutputProcessor:
    """For all the choices of one request that has passed every check."""

    def __init__(
        self,
        request: GenerateRequest,
        processed: ProcessedInput,
        inputs: InputProcessor,
        stats: RequestStats,
    ) -> None:
        self.params, self.message, self.stats = request.params, processed.message, stats
        self.is_streamed = request.is_streamed
        self.model_name = inputs.models.find(request.model).name
        self.response_id = request.request_id or stats.id
        stats.x_request_id = stats.x_request_id or request.request_id or ""
        self._inputs, constraints = inputs, processed.constraints
        self._choices: dict[str, _Choice] = {}
        includes_stop = self.params.include_stop_str_in_output
        self._echoed = (
            request.prompt if request.echo and isinstance(request.prompt, Sequence) else ()
        )
        self._is_truncated = request.truncation is not None
        prompt = request.prompt
        is_new_turn = isinstance(prompt, Conversation) and not prompt.continue_final_message
        for index, new in enumerate(self.message.requests):
            detokenizer = Detokenizer(
                inputs.prompts.tokenizer,
                self.params.stop,
                silent_ids=() if includes_stop else new.stop_token_ids,
                preceding_ids=() if is_new_turn else new.token_ids,
                markers=constraints.markers,
                min_tokens=self.params.min_tokens,
                splitter=constraints.splitter(),
                skip_special_tokens=self.params.skip_special_tokens,
                includes_stop=includes_stop,
            )
            self._choices[new.id] = _Choice(
                index, detokenizer, constraints.parser(), constraints.check()
            )
        self._prompts = self.message.requests[:: self.params.n]  # a prompt counts once in the usage
        self._wants_tokens = self.params.return_tokens or self.params.num_top_logprobs is not None
        self._num_tokens = self._num_accepted = self._num_rejected = 0

    @property
    def is_finished(self) -> bool:
        return all(choice.is_finished for choice in self._choices.values())

    def has_events(self, request_id: str) -> bool:
        return self._choices[request_id].has_events

    def must_echo(self, output: RequestOutput) -> bool:
        """Whether `echo` comes before this output, which has the choice's first tokens."""
        choice = self._choices[output.request_id]
        is_scored = self.message.requests[choice.index].num_prompt_logprobs is not None
        return bool((self._echoed or is_scored) and output.token_ids) and not choice.has_echoed

    def echo(self, output: RequestOutput) -> ChoiceOutput:
        """What the request wants to know of the choice's prompt."""
        choice = self._choices[output.request_id]
        choice.has_echoed = True
        item = ChoiceOutput(choice.index, [], [], [], None, self._usage())
        if self._echoed:
            item = self._echo_text(choice, output.prompt_logprobs)
        if (count := self.params.prompt_logprobs) is not None:
            item = replace(item, prompt_logprobs=self._rank(output.prompt_logprobs, count))
        return item

    def _rank(self, positions: Sequence[RankedLogprobs], count: int) -> PromptLogprobs:
        ranked: PromptLogprobs = [None]
        for own_rank, logprobs in positions:
            ranks = zip([own_rank, *range(1, count + 1)], self._spell(logprobs), strict=False)
            ranked.append(
                {
                    each.token_id: RankedLogprob(each.logprob, rank, each.text)
                    for rank, each in ranks
                }
            )
        return ranked

    def _echo_text(self, choice: _Choice, positions: Sequence[RankedLogprobs]) -> ChoiceOutput:
        """The prompt's first token has no logprob, since nothing predicts it."""
        prompt, count = self._echoed[choice.index // self.params.n], self.params.num_top_logprobs
        token_ids = self.message.requests[choice.index].token_ids
        detokenizer = Detokenizer(self._inputs.prompts.tokenizer, (), skip_special_tokens=False)
        text, texts = detokenizer.extend(token_ids, is_last=True)
        if isinstance(prompt, str) and not self._is_truncated:
            # It lacks any start token that the tokenizer added.
            text, texts[0] = prompt, texts[0] if prompt.startswith(texts[0]) else ""
        logprobs = [] if count is None else [each[: 1 + count] for _, each in positions]
        info = (TokenInfo(False, 0, each) for each in chain([None], logprobs, repeat(None)))
        tokens = list(map(self._token, token_ids, texts, info)) if self._wants_tokens else []
        return ChoiceOutput(choice.index, [TextDelta(text)], [], tokens, None, self._usage())

    def process(self, output: RequestOutput) -> ChoiceOutput | None:
        """Returns None if there are no new tokens, or the choice has already met a stop string."""
        choice = self._choices[output.request_id]
        if output.scheduled:
            choice.num_cached_tokens = output.scheduled.num_cached_tokens
            if choice.index == 0:
                self.stats.scheduled = output.scheduled
        if choice.is_finished or not output.token_ids:
            return None
        if self.params.max_tokens == 0:
            choice.is_finished = True
            return ChoiceOutput(choice.index, [], [], [], "length", self._usage())
        text, token_texts = choice.detokenizer.extend(output.token_ids, bool(output.finish_reason))
        reason = "stop" if choice.detokenizer.is_stopped else output.finish_reason
        num_kept = len(token_texts)
        token_ids, info = output.token_ids[:num_kept], output.token_info[:num_kept]
        events = choice.parser.feed(text, is_last=reason is not None)
        if choice.check:
            choice.check.add(events)
        choice.is_finished = reason is not None
        choice.has_events |= bool(events)
        choice.has_calls |= any(isinstance(event, ToolCall) for event in events)
        self._num_tokens += num_kept
        self._num_accepted += sum(each.is_drafted for each in info)
        self._num_rejected += sum(each.num_rejected for each in info)
        self.stats.record_tokens(self._num_tokens)
        ends_with_eos = reason == "stop" and token_ids[-1] in self._inputs.eos_token_ids
        return ChoiceOutput(
            choice.index,
            events,
            token_ids,
            list(map(self._token, token_ids, token_texts, info)) if self._wants_tokens else [],
            "tool_calls" if choice.has_calls and ends_with_eos else reason,
            self._usage(),
            choice.detokenizer.stop_string,
        )

    async def validate(self, request_id: str, last: ChoiceOutput) -> None:
        """Raises `RequestError` if the choice's finished JSON breaks its schema."""
        if check := self._choices[request_id].check:
            await asyncio.to_thread(check.run, last.finish_reason == "length")

    def _usage(self) -> Usage:
        return Usage(
            sum(len(prompt.token_ids) for prompt in self._prompts),
            self._num_tokens,
            sum(self._choices[prompt.id].num_cached_tokens for prompt in self._prompts),
            self._num_accepted,
            self._num_rejected,
        )

    def _token(self, token_id: int, text: str, info: TokenInfo) -> Token:
        if info.logprobs is None:
            return Token(token_id, text, info.is_drafted)
        sampled, *top = self._spell(info.logprobs)
        return Token(token_id, text, info.is_drafted, sampled, top)

    def _spell(self, logprobs: TopLogprobs) -> list[Logprob]:
        bytes_of = self._inputs.vocabulary.bytes_of
        return [Logprob(token_id, bytes_of(token_id), value) for token_id, value in logprobs]
