"""The fields that add to a completion's text: its prompt, its special tokens and its stop."""

import json

import pytest
import torch

from eyrie.cluster.scheduler.request import Request
from tests.kit import tiny
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig
from tests.kit.routed import routed

PROMPT = "Où est l'aigle? " * 5  # longer than the rows that the head takes at once
PROMPT_IDS = tiny.tokenizer().encode(PROMPT)


@pytest.fixture(scope="module")
def complete(text_model):
    with routed(text_model) as http:

        def complete(**fields):
            body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 3} | fields
            response = http.post("/v1/completions", json=body)
            assert response.status_code == 200, response.text
            if not fields.get("stream"):
                return response.json()["choices"]
            events = response.text.split("\n\n")[:-2]
            return [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]

        yield complete


@torch.no_grad()
def expected_logprobs(model, token_ids):
    """Those of each token after the first, and of the likeliest token in its place."""
    token_ids = torch.tensor([token_ids])
    logprobs = oracle_for(model).model(token_ids).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, token_ids[0, 1:, None])[:, 0], logprobs.amax(1)


def test_an_echoed_prompt_has_the_models_logprobs_even_if_it_is_cached(complete, text_model):
    (plain,), prompts = complete(), [PROMPT_IDS, PROMPT_IDS[:1], PROMPT_IDS[:71]]
    choices = complete(prompt=prompts, echo=True, logprobs=1, max_tokens=1, n=2)
    for number, choice in enumerate(choices):
        prompt, lists = prompts[number // 2], choice["logprobs"]
        assert {len(entries) for entries in lists.values()} == {len(prompt) + 1}
        assert lists["token_logprobs"][0] is lists["top_logprobs"][0] is None
        own, best = expected_logprobs(text_model, prompt)
        assert_same(torch.tensor(lists["token_logprobs"][1:-1]), own)
        assert_same(torch.tensor([max(top.values()) for top in lists["top_logprobs"][1:-1]]), best)
    assert complete(echo=True)[0]["text"] == PROMPT + plain["text"]


def test_an_echo_streams_first_and_its_offsets_lead_to_the_answer(complete):
    (whole,), chunks = (complete(echo=True, logprobs=0, stream=each) for each in (False, True))
    assert (chunks[0]["text"], "".join(c["text"] for c in chunks)) == (PROMPT, whole["text"])
    offsets = [at for chunk in chunks for at in chunk["logprobs"]["text_offset"]]
    assert offsets == whole["logprobs"]["text_offset"]
    assert offsets[len(PROMPT_IDS)] == len(PROMPT)


def test_a_prompts_logprobs_outlive_the_loss_of_the_workers(text_model):
    rig = Rig(text_model, max_num_batched_tokens=16)
    rig.scheduler.add(Request("echo", PROMPT_IDS[:], 1, num_prompt_logprobs=0))
    for _ in range(3):
        rig.step()
    rig.lose_workers()
    rig.run()
    logprobs = torch.tensor([own for _, ((_, own),) in rig.outputs[-1].prompt_logprobs])
    assert_same(logprobs, expected_logprobs(text_model, PROMPT_IDS)[0])


def test_special_tokens_are_spelt_out_on_request_but_not_the_end_token(complete):
    def text(token_id, **fields):
        return complete(logit_bias={token_id: 100}, **fields)[0]["text"]

    assert (text(tiny.IMAGE), text(tiny.IMAGE, skip_special_tokens=False)) == ("", "<image>" * 3)
    assert text(tiny.EOS, skip_special_tokens=False) == ""


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_or_token_is_kept_on_request(complete, stream):
    (letter,) = tiny.tokenizer().encode("a")

    def text(**fields):
        chunks = complete(logit_bias={letter: 100}, max_tokens=9, stream=stream, **fields)
        return "".join(chunk["text"] for chunk in chunks)

    assert (text(stop="aaa"), text(stop=["aaaa", "aaa"], include_stop_str_in_output=True)) == (
        "",
        "aaa",
    )
    assert text(stop_token_ids=[letter], include_stop_str_in_output=True) == "a"
