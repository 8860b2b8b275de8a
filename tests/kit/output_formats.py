"""Made-up models that write each format of tool calls, and a walk through their grammars."""

import json
from dataclasses import replace
from functools import cache, cached_property

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from eyrie.cluster.engine_messages import Grammar
from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.engine.detokenizer import Detokenizer
from eyrie.deploy.engine.replies import ChoiceOutput, Reply
from eyrie.deploy.parsers.events import join_calls
from eyrie.deploy.parsers.output_format import OutputFormat
from eyrie.deploy.structured.lark import GRAMMAR_LIMITS
from eyrie.deploy.structured.matcher import Vocabulary
from tests.kit.templates import BLOCK_TOKENS

MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>"),
    *("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"),
]
MARKER_KINDS = ["special", "added", "text"]
_MERGES = [tuple(pair) for pair in ['{"', '":', '"}', "}}", ">Ċ", "ĊĊ", ":Ġ", "][", ")]", "]{"]]
END = 256 + len(_MERGES)

# Only what gives each format away.
TEMPLATES = {
    "hermes": '{{ tools }}<tool_call>{"name": "f", "arguments": {}}</tool_call>',
    "llama": '{{ tools }}<|start_header_id|>{"name": "f", "parameters": {}}',
    "pythonic": "{{ tools }}<|header_start|>[func_name1(a=1)]",
    "mistral_list": "{{ tools }}[TOOL_CALLS][]",
    "mistral_args": "{{ tools }}[TOOL_CALLS]f[ARGS]{}",
    "qwen_xml": "{{ tools }}<tool_call><function=f><parameter=a>",
    "gemma4": "{{ tools }}<|tool_call>call:f{}<tool_call|>",
}


def spell_calls(format_name, calls):
    """As the published templates write `calls`, which are pairs of a name and arguments."""

    def dump(value):
        return json.dumps(value, ensure_ascii=False)

    def objects(key, **more):
        return [dump({"name": name, key: arguments} | more) for name, arguments in calls]

    def keywords(arguments):
        return ", ".join(f"{key}={dump(value)}" for key, value in arguments.items())

    def xml(name, arguments):
        texts = {key: v if isinstance(v, str) else dump(v) for key, v in arguments.items()}
        inner = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"

    def bare(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{bare(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(bare, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else dump(value)

    return {
        "qwen_xml": "\n".join(xml(*call) for call in calls),
        "gemma4": "".join(f"<|tool_call>call:{n}{bare(given)}<tool_call|>" for n, given in calls),
        "hermes": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects("arguments")),
        "llama": "; ".join(objects("parameters")),
        "pythonic": f"[{', '.join(f'{name}({keywords(given)})' for name, given in calls)}]",
        "mistral_list": f"[TOOL_CALLS][{', '.join(objects('arguments', id='a1B2c3D4e'))}]",
        "mistral_args": "".join(f"[TOOL_CALLS]{name}[ARGS]{dump(given)}" for name, given in calls),
    }[format_name]


@cache
def tokenizers_with(marker_kind):
    """Ours and llguidance's: a token for each byte, and a few that straddle a grammar's words."""
    markers = MARKERS + BLOCK_TOKENS
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", *(markers if marker_kind == "special" else [])])
    tokenizer.add_tokens(markers if marker_kind == "added" else [])
    return tokenizer, LLTokenizer(tokenizer.to_str(), eos_token=[END])


@cache
def _output_format(template, marker_kind, **settings):
    return OutputFormat(tokenizers_with(marker_kind)[0], template, Settings(**settings))


@cache
def _vocabulary(marker_kind):
    return Vocabulary(tokenizers_with(marker_kind)[0], 0, [END])


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def closed(**properties):
    """An object with just these properties."""
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | required


def tool(name, parameters=None, strict=False):
    return {"function": {"name": name, "parameters": parameters, "strict": strict}}


class Answer:
    """The form of one request's answer, used as the engine uses it."""

    def __init__(self, template="", marker_kind="special", prompt="", settings=None, **fields):
        self.tokenizer, self._matcher = tokenizers_with(marker_kind)
        body = ChatBody.parse({"messages": [{"role": "user", "content": "?"}], **fields})
        output_format = _output_format(template, marker_kind, **settings or {})
        self._vocabulary = _vocabulary(marker_kind)
        request, prompt_ids = body.to_request(), self.tokenizer.encode(prompt).ids
        self.constraints = output_format.constraints_for(
            request.prompt, request.content_format, prompt_ids
        )

    def read(self, *pieces):
        """The content, the reasoning, and each call's name and text of arguments."""
        parts = self.read_whole(*pieces)
        return parts.text, parts.reasoning, [(c.name, c.arguments) for c in parts.tool_calls]

    def detokenize(self, *runs, stop=()):
        """The text that the parser is given for each run of tokens, up to a stop string."""
        markers, splitter = self.constraints.markers, self.constraints.splitter()
        detokenizer = Detokenizer(self.tokenizer, stop, markers=markers, splitter=splitter)
        return [
            detokenizer.extend(run, at == len(runs))[0]
            for at, run in enumerate(runs, 1)
            if not detokenizer.is_stopped
        ]

    def events(self, *chunks):
        parser = self.constraints.parser()
        return [
            e for at, text in enumerate(chunks, 1) for e in parser.feed(text, at == len(chunks))
        ]

    def read_whole(self, *chunks):
        reply = Reply.of(ChoiceOutput(0, self.events(*chunks), [], [], None, None))
        return replace(reply, tool_calls=join_calls(reply.tool_calls))

    def read_every_way(self, text):
        whole = self.read(text)
        assert self.read(*text, "") == whole
        for at in range(len(text)):
            assert self.read(text[:at], text[at:]) == whole, at
        return whole

    def fault(self, text, is_out_of_tokens=False):
        """What the check of a finished answer says of it, if anything."""
        if check := self.constraints.check():
            check.add(self.events(text))
            try:
                check.run(is_out_of_tokens)
            except RequestError as error:
                return str(error)
        return None

    def matcher(self):
        return self._first_matcher.deep_copy()

    @cached_property
    def _first_matcher(self):
        matcher = LLMatcher(
            self._matcher, self.constraints.grammar, log_level=0, limits=GRAMMAR_LIMITS
        )
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def guide(self):
        return self._vocabulary.compile(Grammar(self.constraints.grammar, "grammar"))

    def allows(self, text, spelt=False):
        """With `spelt`, markers too are given byte by byte."""
        if self.constraints.grammar is None:
            return True
        pieces = text if spelt else [text]
        token_ids = [i for piece in pieces for i in self.tokenizer.encode(piece).ids]
        matcher = self.matcher()
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def check_drafts_leave_no_trace(self, text):
        """At every position, right drafts and ones that go wrong at each offset are taken back."""
        token_ids = self.tokenizer.encode(text).ids
        guide, plain, masks = self.guide(), self.matcher(), []
        for token_id in [*token_ids, END]:
            masks.append(plain.compute_bitmask())
            assert masks[-1][token_id // 8] >> token_id % 8 & 1, len(masks)
            plain.consume_token(token_id)
        wrong = self.tokenizer.encode("\x01").ids
        for at, token_id in enumerate([*token_ids, END]):
            for count in range(4):
                right = token_ids[at : at + count]
                kept, ahead = guide.look_ahead(right + wrong)
                assert kept[: len(right)] == right
                assert ahead[: len(right) + 1] == masks[at : at + len(right) + 1], at
            guide.advance([token_id])

    def walk(self, rng, start=""):
        """A random answer that the grammar allows, as the text that the reader would be given."""
        matcher, token_ids = self.matcher(), self.tokenizer.encode(start).ids
        assert matcher.consume_tokens(token_ids)
        closers = {self.tokenizer.token_to_id(mark) for mark in '"}]),:'}
        # Chance would never spell what ends a raw string.
        grammar = self.constraints.grammar
        ends = ["\n</parameter>"] * ("</parameter>" in grammar) + ['<|"|>'] * ("<|\\" in grammar)
        while len(token_ids) < 5000:
            for end in ends:
                end_ids = self.tokenizer.encode(end).ids
                if rng.random() < 0.15 and matcher.validate_tokens(end_ids) == len(end_ids):
                    assert matcher.consume_tokens(end_ids)
                    token_ids += end_ids
            allowed = [at for at, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), matcher.get_error()
            favoured = [at for at in allowed if at in closers or at >= END]
            token_id = rng.choice(favoured if favoured and rng.random() < 0.4 else allowed)
            if token_id == END:
                return "".join(self.detokenize(token_ids))
            assert matcher.consume_token(token_id)
            token_ids.append(token_id)
        raise AssertionError(f"no end to {self.tokenizer.decode(token_ids)[:300]!r}")
