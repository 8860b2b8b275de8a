"""Turns a conversation into token ids, in which special tokens that people type stay text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer

from eyrie.cluster.errors import RequestError, StartupError
from eyrie.deploy.chat.continuation import cut_at_end, mark_end
from eyrie.deploy.chat.conversation import Conversation, Message, ToolDefinition
from eyrie.deploy.chat.length import LengthLimit
from eyrie.deploy.chat.mistral_format import MistralFormat
from eyrie.deploy.chat.normalizer import MessageNormalizer
from eyrie.deploy.chat.past_completions import PastCompletions
from eyrie.deploy.chat.sanitizer import Sanitizer
from eyrie.deploy.chat.special_tokens import SpecialTokenEscaper
from eyrie.deploy.chat.template import ChatTemplate
from eyrie.deploy.chat.truncation import Truncation
from eyrie.deploy.json_values import JsonObject
from eyrie.models.loading.mistral.tekken import TekkenTokenizer


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        processor: Any,
        max_tokens: int,
        chat_template: str | None = None,
        bos_token_id: int | None = None,
        default_variables: JsonObject | None = None,
    ) -> None:
        """`tokenizer` and `processor` are transformers'. A text-only model has no processor.

        With `bos_token_id`, a prompt begins with exactly one of that token.
        """
        self.tokenizer: Tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._escaper = SpecialTokenEscaper(self.tokenizer)
        self._limit = LengthLimit(self.tokenizer, max_tokens)
        self._takes_parts = processor is not None
        self._default_variables = default_variables or {}
        self._bos: str | None = tokenizer.bos_token
        self._needed_bos = (
            None if bos_token_id is None else self.tokenizer.id_to_token(bos_token_id)
        )

        texts = chat_template or (processor or tokenizer).chat_template or {}
        self._mistral: MistralFormat | None = None
        if not texts and isinstance(tokenizer, TekkenTokenizer):
            self._mistral = MistralFormat(tokenizer, self._escaper.boundary)
            texts, self._takes_parts = self._mistral.template, True
        texts = {"default": texts} if isinstance(texts, str) else texts
        self.chat_template: str | None = texts.get("tool_use", texts.get("default"))
        self.tokenizer_info: JsonObject = {
            "tokenizer_class": type(tokenizer).__name__,
            **{name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token")},
            "chat_template": texts.get("default"),
        }
        self._templates: dict[str, tuple[MessageNormalizer, PastCompletions]] = {}
        for name in texts.keys() & {"default", "tool_use"}:
            try:
                template = ChatTemplate(
                    texts[name], tokenizer.special_tokens_map, self._takes_parts, name == "tool_use"
                )
            except TemplateSyntaxError as error:
                if chat_template:
                    raise StartupError(
                        "the template of --chat-template or of an adapter has an error in "
                        f"line {error.lineno}: {error.message}"
                    ) from None
                continue  # a model whose own template is broken can still complete prompts
            if reserved := template.find_reserved(self._default_variables):
                raise StartupError(
                    f"--default-chat-template-kwargs cannot set {reserved!r}, which the server sets"
                )
            self._templates[name] = (
                MessageNormalizer(template),
                PastCompletions(template, self._escaper),
            )

    def encode_text(
        self, text: str, add_special_tokens: bool = True, truncation: Truncation | None = None
    ) -> list[int]:
        """A raw prompt is the caller's own template, so its special tokens are special."""
        if add_special_tokens and self._needed_bos:
            text, add_special_tokens = _with_one(self._needed_bos, text), False
        return self._limit.encode(self.tokenizer, text, add_special_tokens, truncation)

    def encode_chat(
        self, conversation: Conversation, truncation: Truncation | None = None
    ) -> list[int]:
        """In the result, each image is one marker token."""
        tools = conversation.tools
        normalizer, past_completions = self._template_for(tools)
        template_kwargs = self._variables_for(conversation, normalizer.template)
        thought_tags = self._mistral.thought_tags if self._mistral else None
        sanitizer = Sanitizer(self._escaper, self._limit, thought_tags)
        variables = sanitizer.value(template_kwargs, "chat_template_kwargs")
        schemas = [sanitizer.tool(tool) for tool in tools]
        given, is_continued = conversation.messages, conversation.continue_final_message
        given = mark_end(given) if is_continued else given
        given = self._mistral.normalize(given) if self._mistral else given
        messages = list(map(sanitizer.message, given))
        if not self._takes_parts:
            messages = [replace(m, parts=("\n".join(p or "" for p in m.parts),)) for m in messages]
        messages = list(map(past_completions.protect, normalizer.normalize(messages, schemas)))
        render, is_opened = normalizer.template.render, conversation.add_generation_prompt
        text = past_completions.unpad(self._join(render(messages, schemas, variables, is_opened)))
        text = cut_at_end(text) if is_continued else text
        # As transformers does: a processor adds what its template left out, a tokenizer does not.
        add_special_tokens = self._takes_parts and not (self._bos and text.startswith(self._bos))
        if self._needed_bos:
            text, add_special_tokens = _with_one(self._needed_bos, text), False
        if self._escaper.mark not in text:
            return self.encode_text(text, add_special_tokens, truncation)
        escaper = self._escaper
        return self._limit.encode(
            escaper.tokenizer, text, add_special_tokens, truncation, escaper.boundary_id
        )

    def in_prompt_order(self, messages: list[Message]) -> list[Message]:
        """The messages in the order in which `encode_chat` writes their images."""
        return self._mistral.in_prompt_order(messages) if self._mistral else messages

    def _variables_for(self, conversation: Conversation, template: ChatTemplate) -> JsonObject:
        variables = conversation.template_kwargs
        if reserved := template.find_reserved(variables):
            raise RequestError(
                f"chat_template_kwargs cannot set {reserved!r}, which is the server's to set",
                param="chat_template_kwargs",
            )
        if (effort := conversation.reasoning_effort) is not None:
            variables = template.with_effort(variables, effort)
        return template.with_nearest_effort(self._default_variables | variables)

    def _template_for(
        self, tools: Sequence[ToolDefinition]
    ) -> tuple[MessageNormalizer, PastCompletions]:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError(
                "this model has no chat template that compiles; "
                "use /v1/completions, or start the server with --chat-template"
            )
        return self._templates[name]

    def _join(self, chunks: Iterable[str]) -> str:
        """Bound the text.

        A template can write far more than it is given, by repeating the tools.
        """
        kept, num_characters = [], 0
        for chunk in chunks:
            kept.append(chunk)
            if (num_characters := num_characters + len(chunk)) > self._limit.max_characters:
                raise self._limit.refusal()
        return "".join(kept)


def _with_one(token: str, text: str) -> str:
    """The text, beginning with exactly one of this token."""
    return token + re.sub(f"^(?:{re.escape(token)})+", "", text)
