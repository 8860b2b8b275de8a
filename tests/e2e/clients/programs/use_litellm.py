"""LiteLLM. The argument is its name for the provider, such as `hosted_vllm`."""

import json
import os
import sys
from functools import partial

import litellm
from pydantic import TypeAdapter

from tests.e2e.clients.programs import errands

complete = partial(
    litellm.completion,
    f"{sys.argv[1]}/{errands.MODEL}",
    api_base=os.environ["OPENAI_BASE_URL"],
    api_key=os.environ["OPENAI_API_KEY"],
    **errands.GREEDY,
)
WEATHER = {
    "name": "get_weather",
    "description": errands.get_weather.__doc__,
    "parameters": TypeAdapter(errands.get_weather).json_schema(),
}
TOOLS = [{"type": "function", "function": WEATHER}]


def about_photo(question):
    image = {"type": "image_url", "image_url": {"url": errands.PHOTO_URL}}
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def whole(messages, **options):
    return complete(messages, **options).choices[0].message


def joined(messages, **options):
    chunks = list(complete(messages, stream=True, **options))
    return litellm.stream_chunk_builder(chunks).choices[0].message


def forecast(ask):
    question = {"role": "user", "content": errands.WEATHER}
    choice = {"type": "function", "function": {"name": "get_weather"}}
    reply = ask([question], tools=TOOLS, tool_choice=choice)
    (call,) = reply.tool_calls
    weather = errands.get_weather(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": weather}
    return ask([question, reply, result], tools=TOOLS).content


chunks = complete(about_photo(errands.DESCRIBE), stream=True)
errands.report(
    streamed=[chunk.choices[0].delta.content or "" for chunk in chunks],
    description=whole(about_photo(errands.DESCRIBE)).content,
    label=json.loads(whole(about_photo(errands.LABEL), response_format=errands.Label).content),
    forecasts=[forecast(whole), forecast(joined)],
)
