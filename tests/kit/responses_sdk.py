"""OpenAI's own client on the Responses API, with every reply held strictly to its types."""

import httpx2
import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(ResponseStreamEvent)


def connect(url, key="none"):
    http = httpx2.Client(trust_env=False, timeout=120, event_hooks={"response": [_validate]})
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def _validate(response):
    if not (response.is_success and response.url.path == "/v1/responses"):
        return
    body = response.read().decode()
    if "event-stream" not in response.headers["content-type"]:
        Response.model_validate_json(body, strict=True)
        return
    for number, lines in enumerate(body.split("\n\n")[:-1]):
        name, data = lines.splitlines()
        event = EVENT.validate_json(data.removeprefix("data: "), strict=True)
        assert (name, event.sequence_number) == (f"event: {event.type}", number)


def gist(item):
    if item.type == "custom_tool_call":
        return item.type, item.status, item.input
    text = item.arguments if item.type == "function_call" else item.content[0].text
    return item.type, item.status, text


def created_and_streamed(client, fields):
    """The response, once the deltas, the items and the end of a stream have all agreed with it."""
    whole = client.responses.parse(**fields)
    with client.responses.stream(**fields) as stream:
        events = list(stream)
    last = events[-1]
    assert (last.type, last.response.usage.total_tokens) == (
        f"response.{whole.status}",
        whole.usage.total_tokens,
    )
    done = [event.item for event in events if event.type == "response.output_item.done"]
    expected = list(map(gist, whole.output))
    assert list(map(gist, done)) == list(map(gist, last.response.output)) == expected
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(e.delta for e in deltas if e.item_id == item.id) for item in done]
    assert joined == [text for _, _, text in expected]
    return whole
