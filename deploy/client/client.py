"""Calls a deployment through its Serve handle, with the same checks and replies as over HTTP."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

from eyrie.cluster.errors import BusyError, EyrieError
from eyrie.deploy.client.bodies import Prompt, as_plain_data, chat_body
from eyrie.deploy.client.image_files import FileLike, ImageLike
from eyrie.deploy.engine.replies import Reply, join
from eyrie.deploy.serve.discovery import APP_NAME, find_server
from eyrie.deploy.serve.embedded import RayAccess, join_ray
from eyrie.models.errors import first_line

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

Result = TypeVar("Result")


class Options(TypedDict, total=False):
    """The fields of the same names in /v1/chat/completions."""

    model: str
    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    min_tokens: int
    max_tokens: int
    max_completion_tokens: int
    ignore_eos: bool
    logprobs: bool
    top_logprobs: int
    return_tokens: bool
    response_format: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str | float
    chat_template_kwargs: Mapping[str, Any]
    cache_salt: str
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    prompt_logprobs: int
    thinking_token_budget: int
    structured_outputs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    mm_processor_kwargs: Mapping[str, Any]
    media_io_kwargs: Mapping[str, Any]
    truncate_prompt_tokens: int
    truncation_side: str
    priority: int
    request_id: str


class Client:
    """A prompt is one user message, or a conversation in OpenAI's format.

    `images`, `files` (such as PDFs) and `videos` are put at the start of its last message, in that
    order. A refusal or a failure raises `EyrieError`.
    """

    def __init__(self, handle: "DeploymentHandle[Any]") -> None:
        """Wrap the handle that `serve.run(eyrie.build_app(...))` returns."""
        self._methods: dict[str, Any] = {
            name: handle.options(method_name=name, stream=True)
            for name in ("chat", "tokenize", "detokenize")
        }

    @classmethod
    def connect(
        cls, address: str | None = None, *, port: int | None = None, app_name: str = APP_NAME
    ) -> Self:
        """Find this user's newest `eyrie serve`, the one on `port`, or the app at a Ray `address`.

        A process belongs to one Ray cluster at a time. If it already has one, the app is sought
        there, and naming another is an error.
        """
        import ray
        from ray import serve

        if not ray.is_initialized():
            join_ray(RayAccess(address) if address else find_server(port))
            # Serve caches its controller's handle by job id, and a new cluster reuses the ids.
            serve.context._disconnect()
            logging.getLogger("ray.serve").setLevel(logging.WARNING)
        elif wanted := address or (port and find_server(port).address):
            current = ray.get_runtime_context().gcs_address
            # One host has many names, so only the ports of two plain addresses are compared.
            host, _, wanted_port = str(wanted).rpartition(":")
            if host and "://" not in host and not current.endswith(f":{wanted_port}"):
                raise EyrieError(
                    f"this process has joined the Ray cluster at {current}, not {wanted}; "
                    "call ray.shutdown() first"
                )
        try:
            return cls(serve.get_app_handle(app_name))
        except serve.exceptions.RayServeException as error:
            raise EyrieError(f"the Ray cluster serves no app named {app_name!r}: {error}") from None

    def chat(
        self,
        prompt: Prompt,
        *,
        images: Sequence[ImageLike] = (),
        files: Sequence[FileLike] = (),
        videos: Sequence[FileLike] = (),
        **options: Unpack[Options],
    ) -> Reply:
        chunks = self.stream(prompt, images=images, files=files, videos=videos, **options)
        return join(list(chunks))

    def stream(
        self,
        prompt: Prompt,
        *,
        images: Sequence[ImageLike] = (),
        files: Sequence[FileLike] = (),
        videos: Sequence[FileLike] = (),
        **options: Unpack[Options],
    ) -> Generator[Reply, None, None]:
        """The reply in chunks. Closing the generator aborts the request."""
        with self._call("chat", chat_body(prompt, images, options, files, videos)) as response:
            yield from map(_unwrap, response)

    async def achat(
        self,
        prompt: Prompt,
        *,
        images: Sequence[ImageLike] = (),
        files: Sequence[FileLike] = (),
        videos: Sequence[FileLike] = (),
        **options: Unpack[Options],
    ) -> Reply:
        chunks = self.astream(prompt, images=images, files=files, videos=videos, **options)
        return join([chunk async for chunk in chunks])

    async def astream(
        self,
        prompt: Prompt,
        *,
        images: Sequence[ImageLike] = (),
        files: Sequence[FileLike] = (),
        videos: Sequence[FileLike] = (),
        **options: Unpack[Options],
    ) -> AsyncGenerator[Reply, None]:
        body = await asyncio.to_thread(chat_body, prompt, images, options, files, videos)
        with self._call("chat", body) as response:
            async for chunk in response:
                yield _unwrap(chunk)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        images: Sequence[ImageLike] = (),
        files: Sequence[FileLike] = (),
        videos: Sequence[FileLike] = (),
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that `chat` would give the model."""
        options = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "cache_salt": cache_salt,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "mm_processor_kwargs": mm_processor_kwargs,
            "media_io_kwargs": media_io_kwargs,
        }
        with self._call("tokenize", chat_body(prompt, images, options, files, videos)) as response:
            return list(_unwrap(next(response)))

    def detokenize(self, token_ids: Sequence[int]) -> str:
        with self._call("detokenize", as_plain_data({"tokens": token_ids})) as response:
            return str(_unwrap(next(response)))

    @contextmanager
    def _call(self, method: str, body: dict[str, Any]) -> Iterator[Any]:
        import ray
        from ray.exceptions import RayError
        from ray.serve.exceptions import BackPressureError, RayServeException

        # After `ray.shutdown()`, any call would start a default Ray, which contacts other hosts.
        if not ray.is_initialized():
            raise EyrieError("this process has left its Ray cluster; connect again", 503)
        response = self._methods[method].remote(body)
        try:
            yield response
        except BackPressureError:
            raise BusyError("too many requests are waiting for a replica") from None
        except (RayError, RayServeException) as error:
            reason = first_line(getattr(error, "cause", None) or error)
            raise EyrieError(f"the server did not answer: {reason}", 503) from error
        finally:
            if ray.is_initialized():
                response.cancel()


def _unwrap(chunk: Result | EyrieError) -> Result:
    if isinstance(chunk, EyrieError):
        raise chunk
    return chunk
