"""Has the target answer through the serving engine, and stores its hidden states."""

import asyncio
import gc
import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from eyrie.actors.local import LocalPipeline
from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import EyrieError, RequestError, StartupError, WorkerLostError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.api.protocol.messages import ChatMessage, TextPart
from eyrie.deploy.cli.train.conversations import Conversation, Skip
from eyrie.deploy.cli.train.workspace import Workspace, cut_short
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.models import multimodal
from eyrie.models.training.features import Example
from eyrie.models.training.recorder import Recorder

_TEMPERATURE = 0.6


async def record_answers(
    settings: Settings,
    plan: PipelinePlan,
    workspace: Workspace,
    conversations: Sequence[Conversation],
    skip: Skip,
    deadline: float = math.inf,
) -> None:
    """Writes the answers that the workspace lacks, in order, until the deadline."""
    groups = defaultdict(list)  # an engine has one set of image settings
    for conversation in conversations:
        image_settings = json.dumps(workspace.image_settings(conversation), sort_keys=True)
        groups[image_settings].append(conversation)
    num_left = len(conversations)
    with tqdm(desc="Answering", total=num_left, unit="conversation", smoothing=0) as progress:
        for image_settings, group in sorted(groups.items(), key=lambda item: len(item[1])):
            now = time.monotonic()
            last_start = now + (deadline - now) * len(group) / num_left  # its share of the time
            num_left -= len(group)
            if now >= deadline:
                return
            own = replace(plan, image_settings=json.loads(image_settings))
            try:
                input_processor = InputProcessor(settings, own)
            except StartupError as error:
                if not group[0].image_settings:  # the fault is in the command
                    raise
                for conversation in group:
                    skip(conversation.origin, str(error))
                continue
            recorder = _FeatureRecorder(own, input_processor, workspace, skip, progress)
            await recorder.run(group, last_start, deadline)
            del recorder
            gc.collect()  # an engine is a cycle of references, and holds the target's weights


class _FeatureRecorder:
    def __init__(
        self,
        plan: PipelinePlan,
        input_processor: InputProcessor,
        workspace: Workspace,
        skip: Skip,
        progress: "tqdm[Any]",
    ) -> None:
        assert isinstance(plan.drafter, Recorder)
        self._recorder, self._scheduler_config = plan.drafter, plan.scheduler_config
        with _without_image_warning():
            self._coordinator = Coordinator(LocalPipeline(plan), plan.scheduler_config)
        self._input_processor, self._workspace = input_processor, workspace
        self._skip, self._progress = skip, progress

    async def run(
        self, conversations: Sequence[Conversation], last_start: float, deadline: float
    ) -> None:
        queue = iter(conversations)
        work = (
            self._work(queue, last_start, deadline)
            for _ in range(self._scheduler_config.max_num_seqs)
        )
        try:
            await asyncio.gather(*work)
        finally:
            self._coordinator.close()

    async def _work(
        self, queue: Iterator[Conversation], last_start: float, deadline: float
    ) -> None:
        while time.monotonic() < last_start and (conversation := next(queue, None)):
            try:
                await self._converse(conversation, deadline)
            except WorkerLostError:
                raise
            except EyrieError as error:
                self._skip(conversation.origin, str(error))
            self._progress.update()

    async def _converse(self, conversation: Conversation, deadline: float) -> None:
        """The target takes each assistant turn itself, and sees its own earlier answers."""
        try:
            turns = _split_turns(await asyncio.to_thread(conversation.read))
        except (OSError, ValueError) as error:  # the file has changed since it was checked
            raise RequestError(str(error)) from None
        history: list[ChatMessage] = []
        for number, turn in enumerate(turns):
            if history and turn[0].tool_calls:
                history.pop()  # the results that follow belong to the data's calls
            history += turn
            path = self._workspace.answer_path(conversation, number)
            if not path.exists():
                await self._answer(history, conversation, path, deadline)
            if time.monotonic() >= deadline or not path.exists():
                return
            text = self._input_processor.prompts.tokenizer.decode(
                Example.load(path).answer_ids.tolist()
            )
            part = TextPart(type="text", text=text.strip())
            history.append(ChatMessage(role="assistant", content=[part]))

    async def _answer(
        self, messages: list[ChatMessage], conversation: Conversation, path: Path, deadline: float
    ) -> None:
        body = ChatBody(
            messages=messages,
            tools=list(conversation.tools),
            temperature=0 if conversation.is_held_out else _TEMPERATURE,
            seed=int(path.stem[:15], 16),
        )
        request, is_whole = None, False
        seconds = None if deadline == math.inf else deadline - time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                (request,), _ = await self._input_processor.admit(body)
                request.max_tokens = min(request.max_tokens, self._workspace.max_tokens)
                async with aclosing(self._coordinator.generate(request)) as updates:
                    async for _ in updates:
                        pass
                is_whole = True
        if request is None:
            return
        if example := self._recorder.take(request.id, request.token_ids, request.num_prompt_tokens):
            example = example.within(self._workspace.feature_spec.window)
            if not example.states.isfinite().all():
                raise RequestError("the target's hidden states overflowed on it")
            example.save(path if is_whole else cut_short(path))
        if is_whole:
            cut_short(path).unlink(missing_ok=True)


@contextmanager
def _without_image_warning() -> Iterator[None]:
    """Nothing is being served, so what the drafter's stand-in can see is no news."""
    level = multimodal.logger.level
    multimodal.logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        multimodal.logger.setLevel(level)


def _split_turns(messages: Sequence[ChatMessage]) -> list[list[ChatMessage]]:
    """The runs of messages that each ask for an answer.

    The data's own answers are dropped, but for its tool calls, which begin the following run.
    """

    def asks(turn: Sequence[ChatMessage]) -> bool:
        roles = {message.role for message in turn}
        return "user" in roles or roles >= {"assistant", "tool"}

    turns: list[list[ChatMessage]] = [[]]
    for message in messages:
        if message.role == "assistant" and asks(turns[-1]):
            turns.append([])
        if message.role != "assistant" or message.tool_calls:
            turns[-1].append(message)
    return list(filter(asks, turns))
