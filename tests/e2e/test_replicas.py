"""`eyrie deploy` on a cluster that outlives it: several replicas, a redeploy and autoscaling."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

import eyrie
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.serve.summary import describe_exposure
from tests.kit.quiet import watched_environment
from tests.kit.rig import chat, replies
from tests.kit.server import EYRIE, KEY, Endpoint, is_alive, wait_until

BARE_RAY = """
import json, os, sys
from eyrie.deploy.serve.embedded import private_ray

with private_ray() as access:
    print(json.dumps([access.address, dict(os.environ)]), flush=True)
    sys.stdin.read()
"""
LONG = chat("Hi", temperature=1, seed=1, max_tokens=400)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, text_model):
    """An endpoint, and a function that runs `eyrie deploy` for it."""
    endpoint, pipes = Endpoint(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        watched_environment(tmp_path_factory.mktemp("cluster")) as watched,
        subprocess.Popen(
            [sys.executable, "-c", BARE_RAY], env=os.environ | watched, **pipes
        ) as ray,
    ):
        address, environment = json.loads(ray.stdout.readline())

        def deploy(flags):
            where = "--ray-address", address, "--port", str(endpoint.port)
            command = [EYRIE, "deploy", text_model, "--served-model-name", "tiny", *where]
            variables = environment | {"EYRIE_API_KEY": KEY}
            return subprocess.run([*command, *flags], env=variables, capture_output=True, text=True)

        yield endpoint, deploy
        ray.stdin.close()
        ray.stdout.read()


def stream(endpoint, body):
    api = openai.OpenAI(base_url=f"{endpoint.url}/v1", api_key=KEY, max_retries=0)
    return api.chat.completions.create(
        model="tiny", stream=True, extra_body={"ignore_eos": True}, **body
    )


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


@pytest.mark.ray
@pytest.mark.slow
class TestOnOneCluster:
    def test_too_few_nodes_are_named(self, cluster):
        result = cluster[1](["--wait-for-nodes", "3", "--placement-timeout", "1"])
        assert result.returncode == 1
        assert result.stderr.endswith("(--placement-timeout) the Ray cluster has 1\n")

    def test_whichever_replica_answers_describes_them_all(self, cluster, text_model):
        endpoint, deploy = cluster
        assert deploy(["--num-replicas", "2"]).returncode == 0
        with ThreadPoolExecutor(16) as threads:
            texts = set(threads.map(lambda _: text_of(stream(endpoint, LONG)), range(16)))
        assert texts == {replies([LONG | {"ignore_eos": True}], text_model)[0].text}
        for _ in range(8):
            ids = [replica["id"] for replica in endpoint.replicas()]
            assert len(set(ids)) == 2
            lines = endpoint.get("/metrics").splitlines()
            served = [line for line in lines if line.startswith("eyrie:requests_total")]
            assert all(any(replica in line for line in served) for replica in ids)
            assert sum(float(line.split()[-1]) for line in served) == 16

    def test_a_redeploy_lets_a_running_request_finish(self, cluster, text_model):
        endpoint, deploy = cluster
        assert deploy([]).returncode == 0
        wait_until(lambda: len(endpoint.replicas()) == 1)
        (old,) = endpoint.replicas()
        stage = psutil.Process(old["workers"][0]["pid"])
        with ThreadPoolExecutor() as threads:
            redeploy, texts = threads.submit(deploy, ["--max-num-seqs", "3"]), []
            while not redeploy.done():  # so that one is running whenever the old replica is stopped
                texts.append(text_of(stream(endpoint, LONG)))
        assert redeploy.result().returncode == 0
        assert set(texts) == {replies([LONG | {"ignore_eos": True}], text_model)[0].text}
        wait_until(lambda: not is_alive(stage))
        assert [replica["id"] == old["id"] for replica in endpoint.replicas()] == [False]

    def test_load_adds_a_replica_and_quiet_removes_it(self, cluster):
        endpoint, deploy = cluster
        delays = {"upscale_delay_s": 1, "downscale_delay_s": 5, "look_back_period_s": 12}
        config = {"max_replicas": 2, "target_ongoing_requests": 2} | delays
        assert deploy(["--autoscaling-config", json.dumps(config)]).returncode == 0
        wait_until(lambda: len(endpoint.replicas()) == 1)

        def is_scaled_up():
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(lambda _: text_of(stream(endpoint, LONG)), range(8)))
            return len(endpoint.replicas()) == 2

        wait_until(is_scaled_up, 150)
        wait_until(lambda: len(endpoint.replicas()) == 1, 300)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"most_replicas": 3}, "autoscaling_config.most_replicas: not a known name"),
        ({"min_replicas": 3, "max_replicas": 2}, "max_replicas .* must be greater"),
    ],
)
def test_an_autoscaling_config_is_checked_when_the_app_is_built(config, cause):
    with pytest.raises(StartupError, match=cause):
        eyrie.build_app({"autoscaling_config": config})


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [
        ("0.0.0.0", None, True),
        ("serving.example", None, True),
        ("0.0.0.0", "key", False),
        ("::1", None, False),
        ("localhost", None, False),
    ],
)
def test_listening_beyond_loopback_without_a_key_warns(host, key, warns):
    assert bool(describe_exposure(Settings(host=host, api_key=key))) == warns
