"""Agent frameworks and LiteLLM against a real `eyrie serve`."""

import json

import pytest

from tests.e2e.clients.programs import errands
from tests.kit.real import SMOLLM, real_oracle

pytestmark = [pytest.mark.real, pytest.mark.ray, pytest.mark.slow]
PROGRAMS = [
    "use_agents_sdk",
    "use_pydantic_ai",
    "use_langchain chat",
    "use_langchain responses",
    "use_litellm hosted_vllm",
    "use_litellm openai",
]


@pytest.mark.parametrize("command", PROGRAMS)
def test_a_framework_sees_streams_parses_and_calls_a_tool(smolvlm, run_program, command):
    printed = run_program(*command.split(), OPENAI_BASE_URL=f"{smolvlm.url}/v1")
    report, oracle = errands.Report.model_validate_json(printed), real_oracle()
    tokens, _ = oracle.greedy((errands.PHOTO, errands.DESCRIBE), errands.GREEDY["max_tokens"])
    expected = oracle.processor.decode(tokens, skip_special_tokens=True)
    assert report.description == "".join(report.streamed) == expected
    assert report.cities == ["Oslo", "Oslo"]
    whole, streamed = report.forecasts
    assert whole == streamed and "snow" in whole


def test_litellm_falls_back_to_a_longer_context(smollm, smolvlm, run_program):
    models = SMOLLM, f"{smollm.url}/v1", errands.MODEL, f"{smolvlm.url}/v1"
    printed = run_program("use_litellm_router", *models, "Hello", "Hello " * 600)
    assert json.loads(printed) == [[SMOLLM] * 2, [errands.MODEL] * 2]
