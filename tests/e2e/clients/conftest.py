"""Two real servers, and a way to run a client's program so that it reaches only them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit.quiet import guarded_environment
from tests.kit.real import SMOLLM
from tests.kit.server import KEY, Server

NO_CALLS_HOME = {
    "HF_HUB_OFFLINE": "1",  # also for `datasets`; the servers have downloaded the models
    "LANGSMITH_TRACING_V2": "false",  # the first of its four spellings that is read
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # otherwise it may load a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@pytest.fixture(scope="package")
def smolvlm(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("smolvlm")) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="package")
def smollm(tmp_path_factory):
    flags = "--pipeline-parallel-size", "2", "--max-model-len", "512"
    with Server(tmp_path_factory.mktemp("smollm"), SMOLLM, *flags) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
def run_program(tmp_path):
    """Gives the last line that a program prints. The test fails if it contacts another host."""

    def run_program(name, *arguments, **variables):
        result = subprocess.run(
            [sys.executable, "-m", f"{__package__}.programs.{name}", *arguments],
            cwd=Path(__file__).parents[3],
            env=os.environ | NO_CALLS_HOME | guarded | {"OPENAI_API_KEY": KEY} | variables,
            stdout=subprocess.PIPE,
            check=True,
            timeout=900,
        )
        return result.stdout.splitlines()[-1]

    with guarded_environment(tmp_path) as guarded:
        yield run_program
