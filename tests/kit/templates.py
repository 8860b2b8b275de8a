"""Small chat templates with the habits of published ones, and conversations to give them."""

import json

from eyrie.deploy.api.protocol.bodies import TokenizeBody
from eyrie.deploy.chat.prompt_encoder import PromptEncoder
from tests.kit import tiny

_CONTENT = (
    "{% macro content(m) %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}{% endmacro %}"
)

# Writes any role, and knows no tools.
PLAIN = _CONTENT + "{% for m in messages %}[{{ m.role }}|{{ content(m) }}]{% endfor %}"

# Writes every field that there is.
THOROUGH = _CONTENT + (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if note is defined %}{{ note if note is string else note | tojson }}{% endif %}"
    "{% for m in messages %}[{{ 'dev' if m.role == 'developer' else m.role }}|{{ m.name }}"
    "{{ m.tool_call_id }}{{ m.reasoning_content }}"
    "{% generation %}{{ content(m) }}{% endgeneration %}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}]{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant|{% endif %}"
)

# As Gemma's first: no system, and roles that alternate.
ALTERNATING = _CONTENT + (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('take turns') }}{% endif %}[{{ m.role }}|{{ content(m) }}]{% endfor %}"
)

# As Qwen3-VL's: a system message anywhere but first is passed over in silence.
OPENING_SYSTEM = _CONTENT + (
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
    "[{{ m.role }}|{{ content(m) }}]{% endif %}{% endfor %}"
)

# As Mistral's newer ones: a system message may follow anything but an answer, which is never empty.
FUSSY = _CONTENT + (
    "{% for m in messages %}{% if m.role == 'assistant' and "
    "(not m.content or (loop.nextitem is defined and loop.nextitem.role == 'system')) %}"
    "{{ raise_exception('no') }}{% endif %}[{{ m.role }}|{{ content(m) }}]{% endfor %}"
)

# As Llama's: the tools go in the first question, a turn has one call, and remarks are dropped.
# That question and the results are taken to be strings.
SINGLE_CALL = _CONTENT + (
    "{% set first = messages | rejectattr('role', 'eq', 'system') | first %}"
    "{% for m in messages %}[{{ m.role }}|{% if tools and m is sameas first %}"
    "{{ tools | length }} tools {{ m.content }}{% elif m.tool_calls %}"
    "({{ m.tool_calls[0].function.arguments | tojson }})"
    "{% elif m.role == 'tool' %}{{ m.content }}{% else %}{{ content(m) }}{% endif %}]{% endfor %}"
)

# As Mistral's older ones: ids of nine characters, no remarks, questions and answers that alternate
# around the calls, and the system text only in a question that ends the conversation.
STRICT = _CONTENT + (
    "{% set has_system = messages[0].role == 'system' %}{% set rest = messages[has_system:] %}"
    "{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}"
    "{% endif %}{% endfor %}{% if tools %}{{ tools | length }} tools {% endif %}"
    "{% for m in rest %}{% set ids = [m.tool_call_id] if m.role == 'tool' "
    "else m.get('tool_calls', []) | map(attribute='id') %}"
    "[{{ m.role }}|{% if has_system and loop.last and m.role == 'user' %}"
    "{{ content(messages[0]) }}\n\n{% endif %}"
    "{% for c in m.tool_calls %}({{ c.function.arguments | tojson }})"
    "{% else %}{{ content(m) }}{% endfor %}"
    "{% for id in ids %}{% if id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "#{{ id }}{% endfor %}]{% endfor %}"
)

# As SmolVLM's: a space precedes a past answer, but is not in the generation prompt.
PADDED = _CONTENT + (
    "{% for m in messages %}{{ m.role }}: {{ content(m) }}{{ eos_token }}{% endfor %}assistant:"
)

# As Llama's: every message is trimmed.
TRIMMING = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "assistant{{ '\n' }}"
)

# As Mistral's reasoning ones: reasoning is read from a part, and not from a field.
THINKING_PARTS = (
    "{% for m in messages %}[{{ m.role }}|{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}]{% endfor %}"
)

# As Inkling's: every part is a typed block, even an empty string, and a result must be a string.
# The first of the tokens takes an image's embeddings.
BLOCK_TOKENS = [
    "<|unused_200054|>",
    *(f"<|message_{author}|>" for author in ("user", "model", "system", "tool")),
    *(f"<|content_{kind}|>" for kind in ("text", "thinking", "image", "xml", "tool_error")),
    *("<|content_invoke_tool_json|>", "<|content_invoke_tool_text|>", "<|end_message|>"),
]
BLOCKS = (
    "{% macro block(role, kind, payload, name='') %}"
    "{{ '<|message_model|>' if role == 'assistant' else '<|message_' ~ role ~ '|>' }}"
    "{{ name }}{{ kind }}{{ payload }}<|end_message|>{% endmacro %}"
    "{% macro text(role, payload, name='') %}"
    "{{ block(role, '<|content_text|>', payload, name) }}{% endmacro %}"
    "{% if tools %}{{ block('system', '<|content_xml|>', "
    "tools | map(attribute='function') | list | tojson, 'tool_declare') }}{% endif %}"
    "{% if reasoning_effort is defined %}{{ text('system', 'Effort ' ~ reasoning_effort) }}"
    "{% endif %}"
    "{% for m in messages %}{% if m.reasoning_content %}"
    "{{ block(m.role, '<|content_thinking|>', m.reasoning_content) }}{% endif %}"
    "{% if m.role == 'tool' %}{% set name = messages | map(attribute='tool_calls') | select "
    "| sum(start=[]) | selectattr('id', 'eq', m.tool_call_id) | join(attribute='function.name') %}"
    "{{ text('tool', m.content if m.content is string else '', name) }}"
    "{% elif m.content is string %}{{ text(m.role, m.content) }}"
    "{% else %}{% for part in m.content or [] %}{{ text(m.role, part.text) if part.type == 'text' "
    "else block(m.role, '<|content_image|>', '<|unused_200054|>') }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}"
    "{% set call = {'name': c.function.name, 'args': c.function.arguments} %}"
    "{{ block(m.role, '<|content_invoke_tool_json|>', call | tojson(separators=(',', ':')), "
    "call.name) }}{% endfor %}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    "{% if add_generation_prompt %}<|message_model|>{% endif %}"
)

# As Gemma 4's: results are inside the model's turn, which goes on after them, and the text of a
# message with calls is written after its results.
WITHIN_TURN = (
    "{{ tools | length if tools else '' }}{% for m in messages if m.role != 'tool' %}"
    "{% if loop.first or m.role != 'assistant' or loop.previtem.role != m.role %}"
    "[{{ m.role }}|{% endif %}{% for c in m.tool_calls %}({{ c.function.arguments | tojson }})"
    "{% endfor %}{% for c in m.tool_calls %}"
    "{{ messages | selectattr('tool_call_id', 'eq', c.id) | join(attribute='content') }}"
    "{% endfor %}{{ m.content }}{% if m.role != 'assistant' or (m.content if loop.last else "
    "loop.nextitem.role != m.role) %}]{% endif %}{% endfor %}"
)

IMAGE = {"type": "image_url", "image_url": "an image"}
TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Sieh zu", "parameters": {"type": "object"}},
}


def message(role, *parts, **fields):
    content = [part if part is IMAGE else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content or None, **fields}


def system(*parts):
    return message("system", *parts)


def user(*parts, **fields):
    return message("user", *parts, **fields)


def assistant(*parts, **fields):
    return message("assistant", *parts, **fields)


def call(call_id, arguments, name="look"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*numbers, remark=""):
    calls = [call(f"call{n:05}", json.dumps({"n": n})) for n in numbers]
    return assistant(remark, tool_calls=calls)


def result(number, *parts):
    return message("tool", *parts or [f"R{number}"], tool_call_id=f"call{number:05}")


class Prompter:
    """A PromptWriter that takes messages and tools as JSON."""

    def __init__(self, template, tokenizer=None, max_tokens=4096, takes_images=True, **options):
        self.tokenizer = tokenizer or tiny.tokenizer()
        self.tokenizer.chat_template = template
        processor = self.tokenizer if takes_images else None  # only its template is read
        self.writer = PromptEncoder(self.tokenizer, processor, max_tokens, **options)

    def ids(self, *messages, tools=(), variables=None):
        fields = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
        body = TokenizeBody.parse(fields)
        return self.writer.encode_chat(body.to_request().prompt)

    def text(self, *messages, **options):
        return self.tokenizer.decode(self.ids(*messages, **options))
