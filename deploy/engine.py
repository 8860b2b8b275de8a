"""The one path that every request takes, over HTTP or a handle, with or without Ray."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.request import Request
from eyrie.deploy.admission import Admission
from eyrie.deploy.replies import Reply, Usage
from eyrie.deploy.schema import ChatBody, CompletionBody
from eyrie.deploy.transcript import Transcript


@dataclass(frozen=True)
class Job:
    """A request that has passed every check. It holds nothing until it is streamed."""

    request: Request
    transcript: Transcript


@dataclass(frozen=True)
class Engine:
    admission: Admission
    coordinator: Coordinator

    async def admit(self, body: ChatBody | CompletionBody) -> Job:
        """Every refusal is raised here, so that it is known before a response begins."""
        self.coordinator.check_health()
        request = await self.admission.admit(body)
        self.coordinator.scheduler.check(request)
        transcript = Transcript(
            self.admission.prompts.tokenizer,
            body.stop,
            silent_ids=request.stop_token_ids,
            preceding_ids=request.token_ids if isinstance(body, CompletionBody) else (),
        )
        return Job(request, transcript)

    async def stream(self, job: Job) -> AsyncGenerator[Reply, None]:
        """Closing or cancelling this aborts the request."""
        request, transcript, num_tokens = job.request, job.transcript, 0
        async with aclosing(self.coordinator.generate(request)) as updates:
            async for update in updates:
                text, token_ids = transcript.extend(update.token_ids, bool(update.finish_reason))
                num_tokens += len(token_ids)
                usage = Usage(request.num_prompt_tokens, num_tokens, request.num_cached_tokens)
                if transcript.is_stopped or update.finish_reason:
                    break
                yield Reply(text, token_ids, None, usage)
        yield Reply(
            text, token_ids, "stop" if transcript.is_stopped else update.finish_reason, usage
        )
