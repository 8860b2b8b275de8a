"""How requests end: by a stop string, an end token, a limit, an abort or a lost worker."""

import asyncio
from dataclasses import replace

import pytest

from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.settings import Settings
from eyrie.deploy.admission import Admission
from tests.kit import tiny
from tests.kit.rig import (
    Scripted,
    admit,
    assert_idle,
    chat,
    plan,
    replies,
    reply_to,
    running_engine,
)

BYTES = tiny.tokenizer().backend_tokenizer


@pytest.fixture(scope="module")
def baseline(text_model):
    """A body whose answer begins with five different ASCII characters, and its whole script."""
    for seed in range(2000):
        body = chat("Hi", temperature=2, seed=seed, max_tokens=8)
        (reply,) = replies([body], text_model)
        letters = [BYTES.decode([token]) for token in reply.token_ids[:5]]
        if len(set(letters) - {""}) == 5 and "".join(letters).isascii():
            prompt = admit(plan(text_model)[1], **body).token_ids
            return body, reply, Scripted(prompt + reply.token_ids)
    raise AssertionError("no seed gave such an answer")


def test_a_stop_string_and_the_limit_may_land_in_one_accepted_run(text_model, baseline):
    body, whole, perfect = baseline
    cases = [(stop_at, limit) for stop_at in range(5) for limit in range(1, 7)]
    bodies = [body | {"stop": whole.text[at], "max_tokens": limit} for at, limit in cases]
    drafted = replies(bodies, text_model, perfect)
    assert drafted == replies(bodies, text_model)
    for (stop_at, limit), reply in zip(cases, drafted, strict=True):
        assert reply.finish_reason == ("stop" if stop_at < limit else "length")
        assert reply.text == whole.text[: min(stop_at, limit)]
        assert reply.token_ids == whole.token_ids[: min(stop_at + 1, limit)]
        assert reply.usage.completion_tokens == len(reply.token_ids)


@pytest.mark.parametrize("at", range(5))
def test_any_token_of_an_accepted_run_may_be_the_end_token(text_model, baseline, at):
    body, whole, perfect = baseline
    blueprint = plan(text_model)[0]
    target = replace(blueprint.target, eos_token_ids=frozenset([whole.token_ids[at]]))
    admission = Admission(Settings(), replace(blueprint, target=target))
    bodies = [body, body | {"max_tokens": at + 1}, body | {"ignore_eos": True}]
    *ended, ignoring = replies(bodies, text_model, perfect, admission=admission)
    for reply in ended:
        assert (reply.text, reply.token_ids) == (whole.text[:at], whole.token_ids[: at + 1])
        assert (reply.finish_reason, reply.usage.completion_tokens) == ("stop", at + 1)
    assert (ignoring.token_ids, ignoring.finish_reason) == (whole.token_ids, "length")


def test_cancelling_a_reader_frees_its_request_and_spares_the_others(vision_model, drafter, oracle):
    async def run():
        async with running_engine(vision_model, drafter) as engine:
            scheduler = engine.coordinator.scheduler
            endless = chat(tiny.WIDE, max_tokens=400, ignore_eos=True)
            doomed = asyncio.create_task(reply_to(engine, endless))
            while not scheduler.counters.decode_steps:  # noqa: ASYNC110
                await asyncio.sleep(0)
            spared = asyncio.create_task(reply_to(engine, chat(tiny.WIDE)))
            doomed.cancel()
            oracle.assert_greedy((tiny.WIDE,), 12, (await spared).token_ids)
            assert scheduler.counters.generation_tokens < 100
            assert_idle(scheduler)

    asyncio.run(run())


def test_a_failed_worker_ends_every_request_with_an_error(text_model):
    class Faulty(Scripted):
        def propose(self, block):
            raise MemoryError("no room")

    async def run():
        async with running_engine(text_model, Faulty([]), max_num_seqs=1) as engine:
            asks = [reply_to(engine, chat("Hi")) for _ in range(3)]
            for error in await asyncio.gather(*asks, return_exceptions=True):
                assert (type(error), error.status) == (WorkerLostError, 503)
            with pytest.raises(WorkerLostError, match="no room"):
                await reply_to(engine, chat("Later"))

    asyncio.run(run())
