"""Generates the target's completions through the serving engine, and stores their hidden states."""

import asyncio
import gc
import json
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs
from tqdm import tqdm

from eyrie.actors.local import LocalPipeline
from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.engine_messages import AddRequests
from eyrie.cluster.errors import EyrieError, RequestError, StartupError, WorkerLostError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.api.protocol.messages import ChatMessage, TextPart
from eyrie.deploy.cli.train.conversations import Skip, TrainingConversation
from eyrie.deploy.cli.train.workspace import Workspace, partial_path
from eyrie.deploy.engine.coordinator_client import CoordinatorClient
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.models.training.features import Example
from eyrie.models.training.recorder import Recorder

_TEMPERATURE = 0.6


async def record_features(
    settings: Settings,
    plan: PipelinePlan,
    workspace: Workspace,
    conversations: Sequence[TrainingConversation],
    skip: Skip,
    deadline: float = math.inf,
) -> None:
    """Record the features that the workspace lacks, in order, until the deadline."""
    groups = defaultdict(list)  # an engine has one set of image settings
    for conversation in conversations:
        image_settings = json.dumps(workspace.image_settings(conversation), sort_keys=True)
        groups[image_settings].append(conversation)
    num_left = len(conversations)
    with tqdm(desc="Recording", total=num_left, unit="conversation", smoothing=0) as progress:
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
                if not group[0].image_settings:  # the error is in the command's own settings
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
        self._coordinator = Coordinator(
            LocalPipeline(plan),
            plan.scheduler_config,
            compile_grammar=lambda grammar: input_processor.vocabulary.compile(grammar),
        )
        self._client = CoordinatorClient(self._coordinator)
        self._input_processor, self._workspace = input_processor, workspace
        self._skip, self._progress = skip, progress

    async def run(
        self, conversations: Sequence[TrainingConversation], last_start: float, deadline: float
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
        self, queue: Iterator[TrainingConversation], last_start: float, deadline: float
    ) -> None:
        while time.monotonic() < last_start and (conversation := next(queue, None)):
            try:
                await self._record_conversation(conversation, deadline)
            except WorkerLostError:
                raise
            except EyrieError as error:
                self._skip(conversation.origin, str(error))
            self._progress.update()

    async def _record_conversation(
        self, conversation: TrainingConversation, deadline: float
    ) -> None:
        """The target writes each assistant's message itself, and sees its own earlier ones."""
        try:
            turns = _split_turns(await asyncio.to_thread(conversation.read))
        except (OSError, ValueError) as error:  # the file has changed since it was checked
            raise RequestError(str(error)) from None
        history: list[ChatMessage] = []
        for number, turn in enumerate(turns):
            if history and turn[0].tool_calls:
                history.pop()  # the results that follow belong to the data's calls
            history += turn
            path = self._workspace.feature_path(conversation, number)
            if not path.exists():
                await self._record(history, conversation, path, deadline)
            if time.monotonic() >= deadline or not path.exists():
                return
            text = self._input_processor.prompts.tokenizer.decode(
                Example.load(path).completion_ids.tolist()
            )
            part = TextPart(type="text", text=text.strip())
            history.append(ChatMessage(role="assistant", content=[part]))

    async def _record(
        self,
        messages: list[ChatMessage],
        conversation: TrainingConversation,
        path: Path,
        deadline: float,
    ) -> None:
        body = ChatBody(
            messages=messages,
            tools=list(conversation.tools),
            temperature=0 if conversation.is_held_out else _TEMPERATURE,
            seed=int(path.stem[:15], 16),
        )
        request, generated, is_whole = None, list[int](), False
        seconds = None if deadline == math.inf else deadline - time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                message, _ = await self._input_processor.process(
                    body.to_request(), uuid.uuid4().hex
                )
                max_tokens = min(message.requests[0].max_tokens, self._workspace.max_tokens)
                request = structs.replace(message.requests[0], max_tokens=max_tokens)
                async with aclosing(
                    self._client.generate(AddRequests([request], message.grammar), lambda _: False)
                ) as outputs:
                    async for output in outputs:
                        generated += output.token_ids
                is_whole = True
        if request is None:
            return
        if example := self._recorder.take(
            request.id, request.token_ids + generated, len(request.token_ids)
        ):
            example = example.within(self._workspace.feature_spec.window)
            if not example.states.isfinite().all():
                raise RequestError("the target's hidden states overflowed on it")
            example.save(path if is_whole else partial_path(path))
        if is_whole:
            partial_path(path).unlink(missing_ok=True)


def _split_turns(messages: Sequence[ChatMessage]) -> list[list[ChatMessage]]:
    """The runs of messages that each need a completion.

    The data's own assistant messages are dropped, except tool calls, which begin the following run.
    """

    def needs_completion(turn: Sequence[ChatMessage]) -> bool:
        roles = {message.role for message in turn}
        return "user" in roles or roles >= {"assistant", "tool"}

    turns: list[list[ChatMessage]] = [[]]
    for message in messages:
        if message.role == "assistant" and needs_completion(turns[-1]):
            turns.append([])
        if message.role != "assistant" or message.tool_calls:
            turns[-1].append(message)
    return list(filter(needs_completion, turns))
