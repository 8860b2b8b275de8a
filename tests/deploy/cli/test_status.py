"""`eyrie status`, against the real routes on loopback, and the start-up banner."""

import re
from dataclasses import replace

import httpx2
import pytest

from eyrie.cluster.learning import LearnerStatus, Promotion
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.scheduler.stats import Period, SchedulerStats
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import Address, WorkerInfo
from eyrie.deploy.cli import banner
from eyrie.deploy.cli.main import main
from eyrie.deploy.serve.summary import Summary
from tests.kit import tiny
from tests.kit.dashboard import dashboard_metrics
from tests.kit.live import live_server
from tests.kit.rig import chat
from tests.kit.routed import CHAT
from tests.kit.server import KEY, free_port, read_metrics
from tests.kit.simulation import make_request


@pytest.fixture
def status(capsys, monkeypatch):
    monkeypatch.delenv("EYRIE_API_KEY", raising=False)

    def status(url, *flags):
        capsys.readouterr()
        code, (out, err) = main(["status", "--url", url, *flags]), capsys.readouterr()
        return code, re.sub(" +", " ", out), err

    return status


def test_it_shows_workers_queues_caches_and_speculation(vision_model, drafter, status):
    with live_server(vision_model, drafter, [3]) as (url, engine):
        assert "Speculation on; nothing decoded yet" in status(url)[1]
        for _ in range(2):
            httpx2.post(url + CHAT, json=chat(tiny.image(5), ignore_eos=True), trust_env=False)
        code, out, _ = status(url)
        stats = engine.coordinator.scheduler.stats
    assert (code, out.splitlines()[0]) == (0, f"{url}: 1 of 1 replica ready")
    for expected in (
        "Requests 0 of 64 running, 0 queued, 0 in admission",
        "KV cache 0% of 1,024 tokens in use; 0 preemptions",
        f"hits among {stats.prompt_tokens} prompt tokens",
        "50% hits among 2 images",
        f"{22 / stats.decode_steps:.2f} tokens per step, "
        f"from {stats.draft_tokens / stats.decode_steps:.1f} drafts",
    ):
        assert expected in out
    assert re.search(r"stage-1 \S+ \d+ cpu 3-7 ", out)


def test_it_shows_each_shard(text_model, status):
    with live_server(text_model) as (url, engine):
        pipeline = engine.coordinator.pipeline
        (stage,) = pipeline.workers
        shards = (Address("stage", 0, shard) for shard in range(2))
        pipeline.workers = [replace(stage, address=each, num_shards=2) for each in shards]
        assert re.search(r"stage-0\.1 \S+ \d+ cpu 0-7, shard 1 of 2 ", status(url)[1])


def test_it_says_what_is_wrong(text_model, status):
    with live_server(text_model, api_key=KEY) as (url, engine):
        assert "needs a key; give --api-key" in status(url)[2]
        assert "refused the key" in status(url, "--api-key", "guess")[2]
        assert "no such route" in status(f"{url}/elsewhere")[2]
        engine.coordinator.unready_reason = "stage-0 \x1b[2J ended"
        code, out, _ = status(url, "--api-key", KEY)
    assert code == 1 and "NOT READY, since stage-0 \ufffd[2J ended" in out
    assert "Speculation off" in out and "Encoder" not in out
    code, out, err = status(f"127.0.0.1:{free_port()}")
    assert (code, out) == (1, "") and "no server answers" in err


def test_it_shows_acceptance_over_time_and_each_promotion(text_model, drafter, status):
    promotions = (Promotion(1, 0, 12, 1.0, 1.5), Promotion(2, 60, 14, 1.5, 1.75))
    with live_server(text_model, drafter) as (url, engine):
        engine.coordinator.scheduler.stats.history += [Period(0, 10, 10), Period(30, 10, 17)]
        engine.coordinator.learner_status = LearnerStatus(1, 2, promotions, 3, error="disk full")
        out, metrics = (
            status(url)[1],
            read_metrics(httpx2.get(f"{url}/metrics", trust_env=False).text),
        )
    for expected in (
        "Over time 1.00 1.70 tokens per step",
        "drafter 2: 1.50 to 1.75 tokens per step, on 14 new requests",
        "3 candidates turned down",
        "FAULT: disk full",
    ):
        assert expected in out
    assert (metrics["drafter_version"], metrics["learner_healthy"]) == (2, 0)
    of_learner = {name for name in metrics if name.startswith(("learner_", "drafter_version"))}
    assert dashboard_metrics(of_learner=True) == of_learner


def test_the_gain_is_that_of_recent_steps():
    stats, request = SchedulerStats(), make_request(0)
    for num_kept in [4] * 5000 + [1] * 1000:
        stats.count_step(request, 3, num_kept)
    assert (stats.recent_drafts, stats.recent_tokens) == pytest.approx((3, 1), abs=0.03)


@pytest.mark.parametrize(("drafter", "words"), [(None, "--drafter"), ("none", "no speculation.\n")])
def test_the_banner_says_why_there_is_no_drafter(drafter, words):
    stages = [WorkerInfo(Address("stage", n), "", 0, "cpu", range(1), kernels="C") for n in (0, 1)]
    summary = Summary(stages, SchedulerConfig(64, 4, 0, 8, 4), 16, None, [])
    text = banner.ready(Settings(model="a/b", drafter=drafter), summary, 1)
    assert re.search(f"No drafter.*{words}", text) and text.count("Backend") == 1


@pytest.mark.parametrize(("num_states", "is_limit"), [(0, False), (3, True), (64, False)])
def test_the_banner_says_if_states_limit_the_requests_that_run(num_states, is_limit):
    summary = Summary([], SchedulerConfig(64, 4, 0, 64, 4, num_states=num_states), 16, None, [])
    text = banner.ready(Settings(model="a/b"), summary, 1)
    assert (f"run at once to {num_states}" in text) == is_limit
