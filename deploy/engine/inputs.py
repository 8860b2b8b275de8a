"""Turns a request body into requests for the scheduler, or into a 400 that says what is wrong."""

import asyncio
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import RequestError, StartupError
from eyrie.cluster.scheduler.request import PromptImage, Request
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.protocol.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from eyrie.deploy.api.protocol.image_parts import ImageFile
from eyrie.deploy.chat.length import context_exceeded
from eyrie.deploy.chat.prompt_encoder import PromptEncoder
from eyrie.deploy.engine.memory_budget import Reserve
from eyrie.deploy.engine.params import Generation, check_token_ids, read_defaults
from eyrie.deploy.media.loader import ImageLoader
from eyrie.deploy.media.processor import ImageProcessor
from eyrie.deploy.parsers.output_format import OutputConstraints, OutputFormat
from eyrie.deploy.structured.matcher import LLGuidanceMatcher, Vocabulary
from eyrie.models.errors import first_line
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.configs import load_tokenizer
from eyrie.models.multimodal import MultimodalModel

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_ANSWER_TOKENS = 512  # pictures are scaled down to leave this room, or an eighth of the context


class _Prompt(NamedTuple):
    token_ids: list[int]
    images: Sequence[PromptImage] = ()


class Admitted(NamedTuple):
    requests: list[Request]  # one for each choice: `n` for the first prompt, then for the next
    form: OutputConstraints


class InputProcessor:
    """Tokenising and decoding run in threads, a piece at a time, so cancelling stops the work."""

    def __init__(self, settings: Settings, plan: PipelinePlan) -> None:
        self.settings, self._plan, self._target = settings, plan, plan.target
        self.max_model_len, self.eos_token_ids = plan.max_model_len, self._target.eos_token_ids
        vision, checkpoint = plan.vision_model(), plan.target.checkpoint
        tokenizer, processor = _load_tokenizer(checkpoint, vision)
        self.prompts = PromptEncoder(
            tokenizer, processor, self.max_model_len, settings.chat_template
        )
        if not self.prompts.tokenizer.encode("Hello", add_special_tokens=False).ids:
            raise StartupError(f"{checkpoint.name} has no tokenizer.json")
        self._loader = ImageLoader(settings, takes_images=vision is not None)
        self._placer = ImageProcessor(plan, vision) if vision else None
        self._output_format = OutputFormat(
            self.prompts.tokenizer, self.prompts.chat_template, settings
        )
        self._defaults = read_defaults(checkpoint, settings.override_generation_config)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        target = self._target
        return Vocabulary(self.prompts.tokenizer, target.spec.vocab_size, target.eos_token_ids)

    async def admit(
        self, body: ChatBody | CompletionBody, reserve: Reserve = lambda num_bytes: None
    ) -> Admitted:
        self.check_model(body.model)
        generation = Generation(body, self._defaults, self._target)
        if body.num_top_logprobs is not None:
            self.vocabulary.require("logprobs")
        if isinstance(body, ChatBody):
            prompts = [await self._chat_prompt(body, reserve, body.max_tokens)]
        else:
            prompts = [await self._raw_prompt(prompt) for prompt in body.prompts]
        return await asyncio.to_thread(self._make_requests, body, generation, prompts)

    async def tokenize(self, body: TokenizeBody, reserve: Reserve) -> list[int]:
        self.check_model(body.model)
        if body.messages:
            return (await self._chat_prompt(body, reserve)).token_ids
        text = body.prompt or ""
        return await asyncio.to_thread(self.prompts.encode_text, text, body.add_special_tokens)

    async def detokenize(self, body: DetokenizeBody) -> str:
        self.check_model(body.model)
        check_token_ids(body.tokens, self._target, "tokens")
        decode = self.prompts.tokenizer.decode_batch  # the batch form releases the GIL
        return str((await asyncio.to_thread(decode, [body.tokens], skip_special_tokens=False))[0])

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self.settings.api_name):
            message = f"the model {str(name)[:200]!r} is not served here; {served!r} is"
            raise RequestError(message, 404, "model", "model_not_found")

    async def _raw_prompt(self, prompt: str | list[int]) -> _Prompt:
        if isinstance(prompt, str):
            prompt = await asyncio.to_thread(self.prompts.encode_text, prompt)
        self._find_room(len(prompt))
        return _Prompt(prompt)

    async def _chat_prompt(
        self, body: ChatBody | TokenizeBody, reserve: Reserve, max_tokens: int | None = None
    ) -> _Prompt:
        # Replacing the messages frees their data URLs, before the wait for a decoding thread.
        body.messages = messages = await self._loader.load(body.messages or [], reserve)
        token_ids = await asyncio.to_thread(
            self.prompts.encode_chat, messages, body.tools, body.chat_template_kwargs
        )
        files = [part for turn in messages for part in turn.content if isinstance(part, ImageFile)]
        if not (files and self._placer):
            return _Prompt(token_ids)
        self._find_room(len(token_ids), has_images=True)  # so that a hopeless one is not decoded
        room = min(max_tokens or _ANSWER_TOKENS, _ANSWER_TOKENS, max(1, self.max_model_len // 8))
        token_ids, images = await self._placer.place(
            token_ids, files, self.max_model_len - room, body.cache_salt or ""
        )
        self._find_room(len(token_ids), has_images=True)
        return _Prompt(token_ids, images)

    def _make_requests(
        self, body: ChatBody | CompletionBody, generation: Generation, prompts: list[_Prompt]
    ) -> Admitted:
        limits = []
        for token_ids, _ in prompts:
            limits.append(generation.max_tokens(self._find_room(len(token_ids))))
            check_token_ids(token_ids, self._target, "prompt")
            if not token_ids:
                raise RequestError("the prompt is empty", param="prompt")
        body.check_size_of_reply(limits)
        form = self._output_format.form(body, prompts[0].token_ids)
        guide = self._compile(form.grammar, body) if form.grammar else None
        requests = [
            Request(
                uuid.uuid4().hex,
                list(token_ids),
                max_tokens,
                generation.sampling(choice),
                generation.stop_token_ids,
                images,
                generation.logits_state(token_ids, guide.copy() if guide else None),
                body.cache_salt or "",
            )
            for (token_ids, images), max_tokens in zip(prompts, limits, strict=True)
            for choice in range(body.n)
        ]
        return Admitted(requests, form)

    def _compile(self, grammar: str, body: ChatBody | CompletionBody) -> LLGuidanceMatcher:
        param = "tools" if body.response_format.wanted is None else "response_format"
        if body.ignore_eos:
            message = f"ignore_eos cannot be used with {param}, whose grammar ends the answer"
            raise RequestError(message, param="ignore_eos")
        return self.vocabulary.compile(grammar, param)

    def _find_room(self, num_prompt_tokens: int, has_images: bool = False) -> int:
        """The tokens left for an answer. A prompt that leaves none is refused."""
        if (room := self.max_model_len - num_prompt_tokens) > 0:
            return room
        advice = "shorten it, or send fewer images" if has_images else "shorten it"
        is_cut = self.max_model_len < self._target.spec.max_positions
        if is_cut and self.settings.max_model_len is None:
            on_gpus = bool(self._plan.gpus)
            flag = "--gpu-memory-utilization" if on_gpus else "--kv-cache-memory-bytes"
            advice += f". The KV cache sets this length, and {flag} sets its size"
        length = f"at least {num_prompt_tokens}" if has_images else num_prompt_tokens
        raise context_exceeded(
            self.max_model_len, f"has {length}, which leaves no room for an answer; {advice}"
        )


def _load_tokenizer(checkpoint: Checkpoint, vision: MultimodalModel | None) -> tuple[Any, Any]:
    """transformers' tokenizer, and its processor if the model takes images."""
    if vision and not any(map(checkpoint.has, _PROCESSOR_FILES)):
        raise StartupError(
            f"{checkpoint.name} has no {' or '.join(_PROCESSOR_FILES)}; "
            "use a copy of the model that is wholly in transformers' format"
        )
    try:
        if vision:
            return vision.processor.tokenizer, vision.processor
        return load_tokenizer(checkpoint), None
    except Exception as error:  # transformers validates with errors of many kinds
        raise StartupError(
            f"cannot load the tokenizer or processor of {checkpoint.name}: {first_line(error)}"
        ) from None
