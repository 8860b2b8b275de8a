"""SmolLM2 through lm-eval's `local-completions`, against lm-eval's own transformers backend."""

import json

import pytest

from tests.kit.real import SMOLLM
from tests.kit.server import KEY

pytestmark = [pytest.mark.real, pytest.mark.ray, pytest.mark.slow]


def test_every_response_and_score_is_that_of_transformers(smollm, run_program):
    def evaluate(backend, arguments):
        return json.loads(run_program("use_lm_eval", backend, arguments))

    def assert_close(actual, expected):
        assert actual == pytest.approx(expected, abs=1e-3)

    expected = evaluate("hf", f"pretrained={SMOLLM},dtype=float32,device=cpu")
    likelihoods, are_greedy = zip(*expected["responses"]["multiple_choice"], strict=True)
    assert set(are_greedy) == {False, True}

    address = f"model={SMOLLM},base_url={smollm.url}/v1/completions"
    for arguments in (
        f"{address},tokenizer_backend=remote,auth_token={KEY}",
        f"{address},tokenizer_backend=huggingface,num_concurrent=4,batch_size=3",
    ):
        actual = evaluate("local-completions", arguments)
        ours, theirs = actual["responses"], expected["responses"]
        assert_close([likelihood for likelihood, _ in ours["multiple_choice"]], likelihoods)
        assert tuple(is_greedy for _, is_greedy in ours["multiple_choice"]) == are_greedy
        assert_close(ours["loglikelihood_rolling"], theirs["loglikelihood_rolling"])
        assert ours["generate_until"] == theirs["generate_until"]
        for task, scores in expected["scores"].items():
            assert_close(actual["scores"][task], scores)
