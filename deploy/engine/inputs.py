"""Turns a `GenerateRequest` into token ids for the coordinator, or into a 400 that says why not."""

import asyncio
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.engine_messages import AddRequests, Grammar, NewRequest, PromptImage
from eyrie.cluster.errors import RequestError, StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.chat.conversation import Conversation, ImageFile, VideoFile, VideoFrames
from eyrie.deploy.chat.length import context_exceeded
from eyrie.deploy.chat.truncation import Truncation
from eyrie.deploy.engine.params import ResolvedParams, check_token_ids, read_defaults
from eyrie.deploy.engine.request import GenerateRequest, GenerationParams, TokenizeRequest
from eyrie.deploy.engine.served_models import ServedModel, ServedModels
from eyrie.deploy.engine.thinking import budget_for
from eyrie.deploy.media.fetch import Reserve
from eyrie.deploy.media.loader import ImageLoader
from eyrie.deploy.media.processor import ImageProcessor
from eyrie.deploy.media.request_settings import settings_for
from eyrie.deploy.media.videos import VideoProcessor
from eyrie.deploy.parsers.output_format import OutputConstraints
from eyrie.deploy.structured.matcher import Vocabulary
from eyrie.deploy.structured.text_grammar import TextGrammar

MAX_UNSTREAMED_LOGPROBS = 1 << 22
_OUTPUT_TOKENS = 512  # images are scaled down to leave this much room, or an eighth of the context


class _Prompt(NamedTuple):
    token_ids: list[int]
    images: Sequence[PromptImage] = ()


class ProcessedInput(NamedTuple):
    message: AddRequests  # with `n` requests for the first prompt, then `n` for the next
    constraints: OutputConstraints


class InputProcessor:
    """Tokenising and image decoding run in threads, step by step, so that cancelling stops them."""

    def __init__(self, settings: Settings, plan: PipelinePlan) -> None:
        self.settings, self._plan, self._target = settings, plan, plan.target
        self.max_model_len, checkpoint = plan.max_model_len, plan.target.checkpoint
        self.models = ServedModels(settings, plan)
        self.eos_token_ids = frozenset[int]().union(*(m.eos_token_ids for m in self.models.all))
        self.prompts, vision = self.models.default.prompts, self.models.default.vision
        if not self.prompts.tokenizer.encode("Hello", add_special_tokens=False).ids:
            raise StartupError(f"{checkpoint.name} has no tokenizer.json or tekken.json")
        self._loader = ImageLoader(settings, [m.vision for m in self.models.all if m.vision])
        if vision:
            self._images = ImageProcessor(plan, vision)
            words, decoders = self.prompts.tokenizer, self._loader.decoders
            self._videos = VideoProcessor(self._images, words, decoders, settings)
        self._defaults = read_defaults(checkpoint, settings.override_generation_config)
        self._seeds = None if settings.seed is None else random.Random(settings.seed % 2**64)
        # A caller's grammar holds its thread while a child process tries it. These are a separate
        # pool, so that other requests never wait for them.
        self._grammar_threads = ThreadPoolExecutor(2, "eyrie-grammars")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.prompts.tokenizer, self._target.spec.vocab_size, self.eos_token_ids)

    async def process(
        self, request: GenerateRequest, request_id: str, reserve: Reserve = lambda num_bytes: None
    ) -> ProcessedInput:
        model = self.models.find(request.model)
        params = ResolvedParams(
            self._seeded(request.params), self._defaults, self._target, model.eos_token_ids
        )
        if request.params.num_top_logprobs is not None:
            self.vocabulary.require("logprobs")
        if request.params.prompt_logprobs is not None:
            self.vocabulary.require("prompt_logprobs")
        prompt, max_tokens = request.prompt, request.params.max_tokens
        truncation = request.truncation and self._resolve(request.truncation, max_tokens)
        if isinstance(prompt, Conversation):
            salt = request.cache_salt
            prompts = [
                await self._chat_prompt(model, prompt, salt, reserve, max_tokens, truncation)
            ]
        else:
            adds_special = request.add_special_tokens
            prompts = [await self._raw_prompt(each, adds_special, truncation) for each in prompt]
        threads = self._grammar_threads if isinstance(request.content_format, TextGrammar) else None
        return await asyncio.get_running_loop().run_in_executor(
            threads, self._finish, request, request_id, model, params, prompts
        )

    async def tokenize(self, request: TokenizeRequest, reserve: Reserve) -> list[int]:
        model = self.models.find(request.model)
        if isinstance(prompt := request.prompt, Conversation):
            return (await self._chat_prompt(model, prompt, request.cache_salt, reserve)).token_ids
        return await asyncio.to_thread(self.prompts.encode_text, prompt, request.add_special_tokens)

    async def detokenize(self, token_ids: list[int], model: str | None) -> str:
        self.models.find(model)
        check_token_ids(token_ids, self._target, "tokens")
        decode = self.prompts.tokenizer.decode_batch  # the batch form releases the GIL
        return str((await asyncio.to_thread(decode, [token_ids], skip_special_tokens=False))[0])

    def _seeded(self, params: GenerationParams) -> GenerationParams:
        """With --seed, requests that have no seed take theirs from one sequence."""
        if self._seeds is None or params.seed is not None:
            return params
        return replace(params, seed=self._seeds.getrandbits(64))

    def _resolve(self, truncation: Truncation, max_tokens: int | None) -> Truncation:
        length, limit = truncation.max_tokens, self.max_model_len
        if length == -1:
            length = limit - (max_tokens or self._output_room())
        if not 0 < length <= limit:
            raise RequestError(
                f"truncate_prompt_tokens must keep 1 to {limit} tokens, not {max(length, 0)}; "
                "-1 keeps what max_tokens leaves of them",
                param="truncate_prompt_tokens",
            )
        return replace(truncation, max_tokens=length)

    def _output_room(self) -> int:
        return min(_OUTPUT_TOKENS, max(1, self.max_model_len // 8))

    async def _raw_prompt(
        self, prompt: str | list[int], add_special_tokens: bool, truncation: Truncation | None
    ) -> _Prompt:
        if isinstance(prompt, str):
            encode = self.prompts.encode_text
            prompt = await asyncio.to_thread(encode, prompt, add_special_tokens, truncation)
        elif truncation:
            prompt = prompt[truncation.keep(truncation.max_tokens)]
        self._find_room(len(prompt))
        return _Prompt(prompt)

    async def _chat_prompt(
        self,
        model: ServedModel,
        conversation: Conversation,
        cache_salt: str,
        reserve: Reserve,
        max_tokens: int | None = None,
        truncation: Truncation | None = None,
    ) -> _Prompt:
        # Replacing the messages frees their data URLs, before the wait for a decoding thread.
        conversation.messages = await self._loader.load(conversation.messages, reserve, cache_salt)
        max_length = self.max_model_len - min(max_tokens or _OUTPUT_TOKENS, self._output_room())
        await self._expand_videos(model, conversation, max_length, cache_salt, reserve, truncation)
        messages = model.prompts.in_prompt_order(conversation.messages)
        parts = (part for message in messages for part in message.parts)
        files = [part for part in parts if isinstance(part, ImageFile | VideoFrames)]
        encode = model.prompts.encode_chat
        if not (files and model.vision):
            return _Prompt(await asyncio.to_thread(encode, conversation, truncation))
        token_ids = await asyncio.to_thread(encode, conversation)
        if not truncation:
            self._find_room(len(token_ids), has_images=True)  # before any image is decoded in vain
        settings = settings_for(model.vision, conversation.image_settings)
        token_ids, images = await self._images.insert_images(
            token_ids, files, max_length, cache_salt, settings, truncation
        )
        self._find_room(len(token_ids), has_images=True)
        return _Prompt(token_ids, images)

    async def _expand_videos(
        self,
        model: ServedModel,
        conversation: Conversation,
        max_length: int,
        cache_salt: str,
        reserve: Reserve,
        truncation: Truncation | None,
    ) -> None:
        """Videos get the room that the text leaves, and at least half of a prompt that is cut."""
        parts = (part for message in conversation.messages for part in message.parts)
        if not (model.vision and any(isinstance(part, VideoFile) for part in parts)):
            return
        num_tokens = len(await asyncio.to_thread(model.prompts.encode_chat, conversation))
        if truncation:
            max_length = min(max_length, truncation.max_tokens)
            num_tokens = min(num_tokens, max_length // 2)
        self._find_room(num_tokens, has_images=True)
        settings = settings_for(model.vision, conversation.image_settings)
        conversation.messages = await self._videos.expand(
            conversation, settings, max_length - num_tokens, cache_salt, reserve
        )

    def _finish(
        self,
        request: GenerateRequest,
        request_id: str,
        model: ServedModel,
        params: ResolvedParams,
        prompts: list[_Prompt],
    ) -> ProcessedInput:
        constraints = _constraints(model, request, prompts[0].token_ids)
        # A grammar may end with the end token of any of the server's models.
        stop_token_ids = params.stop_token_ids.union(
            self.eos_token_ids if constraints.grammar else ()
        )
        choices: list[NewRequest] = []
        for token_ids, images in prompts:
            max_tokens = params.max_tokens(self._find_room(len(token_ids)))
            check_token_ids(token_ids, self._target, "prompt")
            if not token_ids:
                raise RequestError("the prompt is empty", param="prompt")
            budget, num_thinking = None, request.params.thinking_token_budget
            if num_thinking is not None and num_thinking < max_tokens - 1:
                budget = budget_for(num_thinking, constraints.spec, self.prompts.tokenizer)
            choices += [
                NewRequest(
                    f"{request_id}-{len(choices) + choice}",
                    token_ids,
                    max_tokens,
                    params.sampling(choice),
                    stop_token_ids,
                    model.own_images(images),
                    params.logits_params(len(token_ids)),
                    request.cache_salt,
                    _count_prompt_logprobs(request, choice),
                    request.priority,
                    budget,
                    model.lora,
                )
                for choice in range(request.params.n)
            ]
        _check_response_size(request, choices)
        grammar = self._check_grammar(constraints.grammar, request) if constraints.grammar else None
        return ProcessedInput(AddRequests(choices, grammar), constraints)

    def _check_grammar(self, lark: str, request: GenerateRequest) -> Grammar:
        """The coordinator compiles its own matcher, but an error must precede the response."""
        param = "tools" if request.content_format is None else request.format_param
        if request.params.ignore_eos:
            message = f"ignore_eos cannot be used with {param}, whose grammar ends the completion"
            raise RequestError(message, param="ignore_eos")
        self.vocabulary.compile(grammar := Grammar(lark, param))
        return grammar

    def _find_room(self, num_prompt_tokens: int, has_images: bool = False) -> int:
        """The tokens left for the completion. A prompt that leaves none is refused."""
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
            self.max_model_len, f"has {length}, which leaves no room for a completion; {advice}"
        )


def _constraints(
    model: ServedModel, request: GenerateRequest, prompt_ids: list[int]
) -> OutputConstraints:
    conversation = request.prompt if isinstance(request.prompt, Conversation) else None
    try:
        return model.output_format.constraints_for(conversation, request.content_format, prompt_ids)
    except RequestError as error:
        raise _rename_format(error, request.format_param) from None


def _rename_format(error: RequestError, param: str) -> RequestError:
    """The output format knows the content's constraint only as `response_format`."""
    if error.param != "response_format":
        return error
    return RequestError(str(error).replace(error.param, param, 1), error.status, param, error.code)


def _count_prompt_logprobs(request: GenerateRequest, choice: int) -> int | None:
    """A chat reports its prompt's logprobs once, and a completion with each choice."""
    params = request.params
    if choice > 0 and isinstance(request.prompt, Conversation):
        return None
    counts = params.prompt_logprobs, params.num_top_logprobs if request.echo else None
    return max((count for count in counts if count is not None), default=None)


def _check_response_size(request: GenerateRequest, choices: Sequence[NewRequest]) -> None:
    """A response that is not streamed is held in memory. The context bounds a single choice."""
    # A prompt's logprobs are held until its prefill ends, even in a stream.
    of_prompts = sum(
        len(choice.token_ids) * (1 + choice.num_prompt_logprobs)
        for choice in choices
        if choice.num_prompt_logprobs is not None
    )
    num_top, of_answers = request.params.num_top_logprobs, 0
    if num_top is not None and not request.is_streamed:
        of_answers = sum(choice.max_tokens for choice in choices) * (1 + num_top)
    if len(choices) > 1 and of_prompts + of_answers > MAX_UNSTREAMED_LOGPROBS:
        raise RequestError(
            f"the choices could have more than {MAX_UNSTREAMED_LOGPROBS:,} logprobs in all; "
            + ("send fewer prompts" if of_prompts else "lower max_tokens, or stream them"),
            param="prompt_logprobs" if num_top is None else "logprobs",
        )
