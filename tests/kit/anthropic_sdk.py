"""Anthropic's own client, with every reply held strictly to its types."""

import json

import anthropic
import httpx2
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(RawMessageStreamEvent)


def validate(response):
    """The SDK itself builds its objects without checking them."""
    if not response.url.path.endswith("/messages"):
        return
    body = response.read()
    if not response.is_success:
        ErrorResponse.model_validate_json(body, strict=True)
    elif "json" in response.headers["content-type"]:
        Message.model_validate_json(body, strict=True)
    else:
        for name, data in events_of(response):
            assert name == data["type"]
            (ErrorResponse.model_validate if name == "error" else EVENT.validate_python)(data)


def events_of(response):
    events = (event.split("\n") for event in response.text.split("\n\n")[:-1])
    return [(n.removeprefix("event: "), json.loads(d.removeprefix("data: "))) for n, d in events]


def connect(url, **credentials):
    http = httpx2.Client(trust_env=False, timeout=120, event_hooks={"response": [validate]})
    return anthropic.Anthropic(
        base_url=url, max_retries=0, timeout=120, http_client=http, **credentials
    )


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def created_and_streamed(client, **fields):
    """The message, once the SDK's accumulator has made the same of a stream."""

    def gist(reply):
        blocks = [b.model_dump(exclude={"id"}, exclude_none=True) for b in reply.content]
        counts = prompt_tokens(reply), reply.usage.output_tokens
        return blocks, reply.stop_reason, reply.stop_sequence, counts

    whole = client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    return whole
