"""Recovery, the bounded queue, time-outs and what is recorded, on real workers without Ray."""

import asyncio
import logging
import re

import pytest

from eyrie.cluster import watchdog
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import Batch, EncodeImage
from eyrie.cluster.topology import Address
from tests.kit import tiny
from tests.kit.killable import serving, until
from tests.kit.rig import Rig, chat, replies, reply_to
from tests.kit.server import read_metrics
from tests.kit.tiny import TALL, WIDE

CHAT = "/v1/chat/completions"
SEEDED = chat(WIDE, "and", TALL, temperature=1, seed=3, max_tokens=24, ignore_eos=True)


def at_batch(number, fate):
    return lambda order: isinstance(order, Batch) and order.id == number and fate()


def die():
    raise MemoryError


@pytest.mark.parametrize("number", [0, 2, 9])
@pytest.mark.parametrize("fate", [die, lambda: True], ids=["dies", "stalls"])
def test_a_seeded_text_is_the_same_after_a_loss(vision_model, drafter, monkeypatch, fate, number):
    monkeypatch.setattr(watchdog, "_TICK_S", 0.01)

    async def run():
        async with serving(vision_model, drafter, grace=1) as (engine, _):
            engine.coordinator.pipeline.fate = at_batch(number, fate)
            reply = await reply_to(engine, SEEDED)
            assert engine.coordinator.epoch >= 1
            return reply.token_ids

    assert asyncio.run(run()) == replies([SEEDED], vision_model)[0].token_ids


def test_while_it_recovers_health_is_503_and_new_requests_wait(text_model):
    async def run():
        async with serving(text_model) as (engine, http):
            coordinator, pipeline = engine.coordinator, engine.coordinator.pipeline
            pipeline.fate = at_batch(1, die)
            pipeline.may_recover.clear()
            first = asyncio.create_task(http.post(CHAT, json=chat("Hi")))
            await until(lambda: coordinator.unready_reason)
            second = asyncio.create_task(http.post(CHAT, json=chat("Hi")))
            await until(lambda: len(coordinator.scheduler.waiting) == 2)
            assert (await http.get("/health")).status_code == 503
            coordinator.check_health()  # so Serve leaves the replica alone
            pipeline.may_recover.set()
            assert (await first).json()["choices"] == (await second).json()["choices"]
            assert (await http.get("/health")).status_code == 200
            assert (await http.get("/cluster")).json()["replicas"][0]["epoch"] == 1

    asyncio.run(run())


def test_an_image_that_kills_its_encoder_fails_alone(vision_model, oracle):
    async def run():
        async with serving(vision_model) as (engine, http):
            engine.coordinator.pipeline.fate = lambda o: (
                isinstance(o, EncodeImage) and o.data == TALL and die()
            )
            bad, good = await asyncio.gather(
                http.post(CHAT, json=chat(TALL)), reply_to(engine, chat(WIDE))
            )
            assert bad.status_code == 500
            assert "a worker was lost each time" in bad.json()["error"]["message"]
            oracle.assert_greedy((WIDE,), 12, good.token_ids)

    asyncio.run(run())


def test_recovery_that_keeps_failing_gives_up_and_tells_everyone(text_model):
    async def fail(timeout_s):
        attempts.append(timeout_s)
        raise WorkerLostError("the new one ended too")

    async def run():
        async with serving(text_model) as (engine, _):
            pipeline = engine.coordinator.pipeline
            pipeline.fate, pipeline.recover = at_batch(1, die), fail
            with pytest.raises(WorkerLostError, match=r"MemoryError.*the new one ended too"):
                await reply_to(engine, chat("Hi"))
            with pytest.raises(WorkerLostError):
                engine.coordinator.check_health()

    attempts = []
    asyncio.run(run())
    assert len(attempts) == 3


def test_a_recovery_that_hangs_is_given_up_but_not_while_it_downloads(text_model, monkeypatch):
    for name in "_MIN_DRAIN_S", "_MAX_LOAD_S", "_LOAD_TICK_S":
        monkeypatch.setattr(f"eyrie.cluster.coordinator.{name}", 0.01)
    monkeypatch.setattr(watchdog.Watchdog, "time_left", lambda *_: 0)

    async def run():
        async with serving(text_model, grace=0) as (engine, _):
            pipeline = engine.coordinator.pipeline
            pipeline.fate, pipeline.is_downloading = at_batch(1, die), True
            pipeline.may_recover.clear()
            reply = asyncio.create_task(reply_to(engine, chat("Hi")))
            await until(lambda: engine.coordinator.unready_reason)
            await asyncio.sleep(0.2)
            engine.coordinator.check_health()
            pipeline.is_downloading = False
            with pytest.raises(WorkerLostError, match="did not load in time"):
                await reply

    asyncio.run(run())


def test_beyond_the_queue_comes_a_429_before_the_body_is_read(text_model):
    async def run():
        async with serving(text_model, max_waiting_requests=1) as (engine, http):
            scheduler = engine.coordinator.scheduler
            engine.coordinator.pipeline.fate = lambda _: True
            held = [asyncio.create_task(http.post(CHAT, json=chat(str(n)))) for n in range(3)]
            await until(lambda: len(scheduler.waiting) + len(scheduler.running) == 3)
            refusal = await http.post(CHAT, content=b"not even JSON")
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert (await http.get("/health")).status_code == 200
            for task in held:
                task.cancel()
            await until(lambda: not scheduler.waiting)
            assert (await http.post(CHAT, content=b"not even JSON")).status_code == 400

    asyncio.run(run())


def test_a_request_times_out_whether_it_runs_or_waits(text_model):
    async def run():
        async with serving(text_model, request_timeout=0.5) as (engine, http):
            engine.coordinator.pipeline.fate = lambda order: order.id > 3
            bodies = [chat(str(n), stream=n == 0) for n in range(3)]
            streamed, *whole = await asyncio.gather(*(http.post(CHAT, json=b) for b in bodies))
            assert [response.status_code for response in whole] == [504, 504]
            assert "--request-timeout" in streamed.text.split("data: ")[-1]
            assert not engine.coordinator.scheduler.waiting

    asyncio.run(run())


def test_each_request_leaves_one_line_without_its_content_and_is_measured(
    vision_model, drafter, caplog
):
    async def run():
        async with serving(vision_model, drafter) as (engine, http):
            reply = await http.post(CHAT, json=chat(WIDE, "secret", ignore_eos=True))
            await http.post(CHAT, json=chat("secret", model="secret\nforged line"))
            doomed = asyncio.create_task(reply_to(engine, chat("secret", max_tokens=400)))
            await until(lambda: engine.coordinator.scheduler.running)
            doomed.cancel()
            await asyncio.wait([doomed])
            return reply.json()["id"], (await http.get("/metrics")).text

    with caplog.at_level(logging.INFO, "eyrie.requests"):
        reply_id, metrics = asyncio.run(run())
    lines = [record.message for record in caplog.records if record.name == "eyrie.requests"]
    assert re.findall(r" outcome=(\w+)", " ".join(lines)) == ["length", "404", "abort"]
    assert not re.search("secret|forged", " ".join(lines))
    assert lines[0].startswith(f"request={reply_id.removeprefix('chatcmpl-')} ")
    assert " images=1 " in lines[0]
    figures = read_metrics(metrics)
    assert figures["e2e_request_latency_seconds_count"] == 1
    assert figures["request_queue_time_seconds_count"] == 2
    assert (
        0 < figures["time_to_first_token_seconds_sum"] < figures["e2e_request_latency_seconds_sum"]
    )
    assert re.search(
        r'eyrie:requests_total\{model_name=".+",outcome="404",replica="r1"} 1', metrics
    )


def test_images_spread_over_encoders_and_return_to_the_one_that_has_them(vision_model, oracle):
    rig = Rig(vision_model, num_encoders=2, enable_prefix_caching=False)
    encoders = [rig.pipeline.by_address[Address("encoder", rank)] for rank in range(2)]
    third = tiny.image(5)
    for parts in [(WIDE, "a", TALL), (TALL, "b", WIDE, "c", third), (third, "d", TALL)]:
        oracle.assert_greedy(parts, 12, rig.answer(*parts))
    assert sorted(len(encoder.cache) for encoder in encoders) == [1, 2]
    assert rig.stats.encoder_cache_misses == 3
