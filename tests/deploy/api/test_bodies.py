"""Bodies as the clients of other servers write them."""

import json
import tracemalloc

import pytest

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.protocol.bodies import ChatBody, CompletionBody
from eyrie.deploy.client.bodies import chat_body
from tests.kit.rig import admit, chat, make_plan


def completion(**fields):
    return CompletionBody.parse(json.dumps({"prompt": "Hi"} | fields).encode())


@pytest.fixture
def input_processor(text_model):
    return make_plan(text_model)[1]


def test_a_seed_of_minus_one_is_a_new_seed_each_time(input_processor):
    def seeds(seed):
        return {admit(input_processor, "Hi", seed=seed).sampling.seed for _ in range(3)}

    assert (len(seeds(-1)), len(seeds(-2))) == (3, 1)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_a_limit_of_minus_one_is_no_limit(input_processor, name):
    request = admit(input_processor, "Hi", **{name: -1})
    assert request.num_prompt_tokens + request.max_tokens == input_processor.max_model_len
    assert completion(**{name: -1}).max_tokens is None


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"stop": ""}, {"stop": []}),
        ({"stop": ["", "."]}, {"stop": ["."]}),
        ({"logit_bias": []}, {"logit_bias": {}}),
        ({"logit_bias": {"7": False}}, {"logit_bias": {7: -100}}),
        ({"logit_bias": [[7, False], [8, 0]]}, {"logit_bias": {7: -100, 8: 0}}),
        ({"repeat_penalty": 1.0, "repeat_last_n": 64}, {"repetition_penalty": 1}),
        (
            {"repeat_last_n": 0, "repeat_penalty": 1.1, "presence_penalty": 1},
            {"repetition_penalty": 1, "presence_penalty": 0},
        ),
    ],
    ids=str,
)
def test_an_off_value_means_what_it_means_to_llama_cpp(given, meant):
    assert completion(**given).model_dump(include=set(meant)) == meant


def test_features_that_are_switched_off_change_nothing(input_processor):
    vllm = {"use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "priority": 0}
    llama_cpp = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5.0, "top_n_sigma": -1.0}
    plain, other = (admit(input_processor, "Hi", seed=1, **more) for more in ({}, vllm | llama_cpp))
    assert (other.sampling, other.token_ids) == (plain.sampling, plain.token_ids)


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2},
        {"repeat_penalty": 1.1},
        {"repeat_last_n": 64, "presence_penalty": 1},
        {"logit_bias": ["71"]},
        {"max_tokens": -2},
    ],
    ids=str,
)
def test_a_feature_that_is_switched_on_is_still_refused_by_name(fields):
    with pytest.raises(RequestError) as caught:
        completion(**fields)
    assert caught.value.param == next(iter(fields))


ODD, READ = "\ude00 \ud83d\ud83d\ude00 \\ud83d", "\ufffd \ufffd\N{GRINNING FACE} \\ud83d"
TRANSPORTS = {
    "escaped": lambda body: json.dumps(body).encode(),
    "handle": lambda body: chat_body(body.pop("messages"), [], body),
}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_lone_surrogate_is_read_as_the_replacement_character(transport):
    body = ChatBody.parse(TRANSPORTS[transport](chat(ODD, stop=ODD, chat_template_kwargs={ODD: 1})))
    assert body.messages[0].content[0].text == READ
    assert (body.stop, body.chat_template_kwargs) == ([READ], {READ: 1})
    assert completion(prompt=ODD).prompts == [READ]


@pytest.mark.parametrize(("transport", "num_copies"), [("escaped", 1), ("handle", 0)])
def test_a_large_body_without_a_lone_surrogate_is_not_copied_to_look(transport, num_copies):
    size = 1 << 22
    fields = chat("\N{GRINNING FACE}", "x" * size)
    body = json.dumps(fields).encode() if transport == "escaped" else fields
    tracemalloc.start()
    try:
        ChatBody.parse(body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (num_copies + 0.5) * size
