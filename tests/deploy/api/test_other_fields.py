"""Every route treats a field that it does not declare by one rule."""

import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.paths import BODY_OF_PATH
from eyrie.deploy.api.protocol import other_fields
from eyrie.deploy.api.protocol.known_fields import INERT, NEUTRAL_VALUES

_CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
_LEAST = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": _CHAT | {"max_tokens": 1},
    "/v1/responses": {"input": "Hi"},
    "/detokenize": {"tokens": [1]},
}


def parse(path, **fields):
    return BODY_OF_PATH[path].parse(_LEAST.get(path, _CHAT) | fields)


@pytest.fixture
def logged(monkeypatch):
    lines = []
    monkeypatch.setattr(other_fields, "_logged", set())
    monkeypatch.setattr(
        other_fields.logger, "log", lambda _, form, *given: lines.append(form % given)
    )
    return lines


@pytest.mark.parametrize("path", BODY_OF_PATH)
def test_a_field_is_refused_if_it_matters_or_is_misspelt_and_otherwise_ignored(path, logged):
    with pytest.raises(RequestError, match=r"'documents' is not supported$"):
        parse(path, documents=[{"text": "An eagle"}])
    for typo, meant in ("temprature", "temperature"), ("maxTokens", "max_tokens"):
        with pytest.raises(
            RequestError, match=f"'{typo}' is not supported; did you mean '{meant}'"
        ):
            parse(path, **{typo: 1})
    for _ in range(2):
        parse(path, documents=[], **{"tenant\n\u202e": 7})
    assert logged == [r"Ignoring the field 'tenant\n\u202e', in this request and in later ones"]


def test_a_sampling_field_matters_only_where_something_is_sampled():
    with pytest.raises(RequestError, match="frequency_penalty"):
        parse("/v1/messages", frequency_penalty=1)
    for path in "/tokenize", "/v1/messages/count_tokens":
        parse(path, frequency_penalty=1, max_tokens=5)


def test_unknown_fields_cost_bounded_work_and_memory(logged, monkeypatch):
    monkeypatch.setattr(other_fields, "MAX_LOGGED", 3)
    parse("/detokenize", **{f"{number}" + "x" * 1000: 1 for number in range(5)})
    assert len(logged) == 3
    assert max(map(len, logged)) < 200
    with pytest.raises(RequestError, match="33 unknown fields, of 32"):
        parse("/detokenize", **{f"{number}": 1 for number in range(33)})


def test_every_field_of_the_sdks_and_of_our_own_routes_is_known():
    kinds = (
        chat_create_params.CompletionCreateParamsStreaming,
        completion_create_params.CompletionCreateParamsStreaming,
        response_create_params.ResponseCreateParamsStreaming,
        message_create_params.MessageCreateParamsStreaming,
    )
    names = {name for kind in kinds for name in kind.__annotations__}
    for body in BODY_OF_PATH.values():
        names |= {field.alias or name for name, field in body.model_fields.items()}
    assert names - INERT - NEUTRAL_VALUES.keys() == set()
