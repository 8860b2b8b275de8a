"""`eyrie serve --learn-drafter` with two replicas, whose learner and drafters get killed."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import openai
import pytest

from tests.kit.quiet import watched_environment
from tests.kit.server import KEY, Server, wait_until
from tests.kit.training import write_learnable_model

pytestmark = [pytest.mark.ray, pytest.mark.slow]
SECRET = "Zanzibar"


def test_it_learns_for_every_replica_and_survives_its_losses(tmp_path):
    model, folder = write_learnable_model(tmp_path / "model"), tmp_path / "drafter"
    flags = "--learn-drafter", "drafter", "--num-replicas", "2", "--no-prompt-lookup"
    flags += "--num-speculative-tokens", "3", "--served-model-name", "tiny"
    with (
        watched_environment(tmp_path) as watched,
        Server(tmp_path, model, *flags, environment=watched) as server,
    ):
        server.wait_until_ready()
        assert {path.name for path in folder.iterdir()} == {"config.json", "model.safetensors"}
        api, numbers = (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0),
            count(),
        )

        def ask(prompt, **options):
            fields = {"max_tokens": 48, "temperature": 0, "extra_body": {"ignore_eos": True}}
            return api.completions.create(model="tiny", prompt=prompt, **fields | options)

        def have_traffic():
            """The tokens a step on each replica."""
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(ask, (f"{SECRET} {next(numbers)}" for _ in range(24))))
            time.sleep(2)  # the learner needs idle time
            return [replica["speculation"]["tokens_per_step"] for replica in server.replicas()]

        def seeded():
            return ask("Hello", temperature=1, seed=3).choices[0].text

        def learner():
            return server.replicas()[0]["learner"]

        text = seeded()
        wait_until(lambda: min(have_traffic()) > 1.3, 300)
        assert len({replica["learner"]["pid"] for replica in server.replicas()}) == 1
        assert seeded() == text and "Promoted drafter 1" in server.log
        assert "The learner has a fault" not in server.log

        before = learner()
        os.kill(before["pid"], signal.SIGKILL)
        assert seeded() == text
        wait_until(lambda: learner()["pid"] != before["pid"] and not learner()["error"])
        assert learner()["version"] >= before["version"]
        assert [replica["epoch"] for replica in server.replicas()] == [0, 0]

        for replica in server.replicas():
            os.kill(replica["workers"][-1]["pid"], signal.SIGKILL)
        wait_until(lambda: all(replica["epoch"] for replica in server.replicas()))
        assert min([have_traffic() for _ in range(3)][-1]) > 1.3
        assert seeded() == text and SECRET not in server.log
