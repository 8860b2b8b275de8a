"""Puts together the chat template for a version of Mistral's tokenizer.

It spells only the tokens of that version, since the format of tool calls is detected from them.
Where it refuses a conversation or leaves a part out, `MessageNormalizer` rearranges the messages.
"""

import json
from string import Template

from eyrie.models.loading.mistral.tekken import Choice

_OUTLINE = Template("""
{% macro content(message, takes_images=true) %}
    {% if message.content is string %}{{ message.content }}{% else %}
        {% for part in message.content %}
            {% if part.type == 'text' %}{{ part.text }}
            {% elif part.type == 'image' and takes_images %}[IMG]{% endif %}
        {% endfor %}
    {% endif %}
{% endmacro %}

{% macro call_id(id) %}
    {% if id | length != 9 %}{{ raise_exception('an id must have 9 characters') }}{% endif %}
    {{ id }}
{% endmacro %}

{% set user = namespace(first=none, last=none) %}
{% for message in messages %}
    {% if message.role == 'user' %}
        {% if user.first is none %}{% set user.first = loop.index %}{% endif %}
        {% set user.last = loop.index %}
    {% endif %}
{% endfor %}

<s>
{% for message in messages %}
    {% if message.role == 'user' %}
        {% if loop.index == user.$place_of_tools %}
            {% if tools %}
                [AVAILABLE_TOOLS][
                {% for function in tools | map(attribute='function') %}
                    {{ {'type': 'function', 'function': {
                        'name': function.name,
                        'description': function.get('description', ''),
                        'parameters': function.get('parameters', {})}} | tojson }}
                    {{ '' if loop.last else ', ' }}
                {% endfor %}
                ][/AVAILABLE_TOOLS]
            {% endif %}
            $settings
        {% endif %}
        [INST]{{ content(message) }}[/INST]
    {% elif message.role == 'assistant' %}
        $reasoning
        {{ content(message) }}
        {% if message.tool_calls %}$calls{% endif %}
        </s>
    {% elif message.role == 'tool' %}
        [TOOL_RESULTS]$result[/TOOL_RESULTS]
    {% else %}
        [SYSTEM_PROMPT]{{ content(message) }}[/SYSTEM_PROMPT]
    {% endif %}
{% endfor %}
""")

_REASONING = "{% if message.reasoning %}[THINK]{{ message.reasoning }}[/THINK]{% endif %}"
_SETTINGS = Template("""
{% set effort = reasoning_effort | default($default, true) %}
{% if effort and effort not in $values %}
    {{ raise_exception('reasoning_effort must be one of ' ~ $values ~ ', not ' ~ effort) }}
{% elif effort %}
    [MODEL_SETTINGS]{{ {'reasoning_effort': effort} | tojson }}[/MODEL_SETTINGS]
{% endif %}
""")

_LISTED_CALLS = """
[TOOL_CALLS][
{% for call in message.tool_calls %}
    {{ dict(call.function, id=call_id(call.id)) | tojson }}{{ '' if loop.last else ', ' }}
{% endfor %}
]
"""
_NO_TEXT = "{% if content(message) %}{{ raise_exception('calls cannot have text') }}{% endif %}"
_NAMED_CALLS = Template("""
{% for call in message.tool_calls %}
    [TOOL_CALLS]{{ call.function.name }}$id[ARGS]{{ call.function.arguments | tojson }}
{% endfor %}
""")
_CALLS = {
    3: _NO_TEXT + _LISTED_CALLS,
    7: _LISTED_CALLS,
    11: _NAMED_CALLS.substitute(id="[CALL_ID]{{ call_id(call.id) }}"),
    13: _NAMED_CALLS.substitute(id=""),
    15: _NAMED_CALLS.substitute(id=""),
}

_RESULTS = {
    3: '{"content": {{ content(message, false) }}, '
    '"call_id": {{ call_id(message.tool_call_id) | tojson }}}',
    7: "{{ call_id(message.tool_call_id) }}[TOOL_CONTENT]{{ content(message, false) }}",
    11: "{{ call_id(message.tool_call_id) }}[TOOL_CONTENT]{{ content(message, false) }}",
    13: "{{ content(message, false) }}",
    15: "{{ content(message) }}",
}


def build_template(version: int, has_reasoning: bool, effort: Choice | None) -> str:
    settings = ""
    if effort:
        default, values = json.dumps(effort.default or ""), json.dumps(effort.values)
        settings = _SETTINGS.substitute(default=default, values=values)
    text = _OUTLINE.substitute(
        place_of_tools="first" if version >= 13 else "last",
        settings=settings,
        reasoning=_REASONING if has_reasoning else "",
        calls=_CALLS[version],
        result=_RESULTS[version],
    )
    return "".join(line.strip() for line in text.splitlines())
