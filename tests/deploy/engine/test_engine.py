"""How requests end: by a stop string, an end token, a limit, an abort or a lost worker."""

import asyncio
from dataclasses import replace

import msgspec
import pytest

from eyrie.cluster.engine_messages import AbortRequest, AddRequests, RequestOutput
from eyrie.cluster.errors import BusyError, EyrieError, WorkerLostError
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine.inputs import InputProcessor
from tests.kit import tiny
from tests.kit.rig import (
    Scripted,
    admit,
    assert_idle,
    chat,
    make_plan,
    reading,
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
            prompt = admit(make_plan(text_model)[1], **body).token_ids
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
    plan = make_plan(text_model)[0]
    target = replace(plan.target, eos_token_ids=frozenset([whole.token_ids[at]]))
    input_processor = InputProcessor(Settings(), replace(plan, target=target))
    body = body | {"logprobs": True}
    by_id = body | {"ignore_eos": True, "stop_token_ids": [whole.token_ids[at]]}
    bodies = [body, body | {"max_tokens": at + 1}, by_id, body | {"ignore_eos": True}]
    *ended, ignoring = replies(bodies, text_model, perfect, input_processor=input_processor)
    for reply in ended:
        assert (reply.text, reply.token_ids) == (whole.text[:at], whole.token_ids[: at + 1])
        assert (reply.finish_reason, reply.usage.completion_tokens) == ("stop", at + 1)
        assert reply.usage.rejected_drafts == 0
        assert [token.logprob.token_id for token in reply.tokens] == reply.token_ids
    assert (ignoring.token_ids, ignoring.finish_reason) == (whole.token_ids, "length")


def test_no_stop_string_ends_an_answer_within_min_tokens(text_model, baseline):
    body, whole, perfect = baseline
    bodies = [body | {"stop": whole.text[1:3], "min_tokens": count} for count in (2, 3)]
    stopped, spared = replies(bodies, text_model, perfect)
    assert (stopped.text, spared.text) == (whole.text[0], whole.text)


def test_tokens_and_usage_tell_which_drafts_were_right(text_model, baseline):
    body, whole, perfect = baseline
    body = body | {"return_tokens": True}
    for wrong_at, marks, rejected in (None, "-+++-++-", 0), (1, "-+-+-+--", 5), (0, "-" * 8, 15):
        (reply,) = replies([body], text_model, replace(perfect, wrong_at=wrong_at))
        assert "".join("-+"[token.is_drafted] for token in reply.tokens) == marks
        usage = reply.usage
        assert (usage.accepted_drafts, usage.rejected_drafts) == (marks.count("+"), rejected)
        assert "".join(token.text for token in reply.tokens) == whole.text


def test_choices_differ_share_their_prompt_and_repeat_with_their_seed(vision_model, drafter):
    body = chat(tiny.WIDE, "Describe it", temperature=1, seed=3, ignore_eos=True)

    async def run():
        async with running_engine(vision_model, drafter) as engine:
            first = await reply_to(engine, body | {"n": 4})
            stats = engine.coordinator.scheduler.stats
            assert stats.encoder_cache_misses == 1
            assert stats.prefix_cache_hits >= 3 * (first.usage.prompt_tokens - 4)
            later = [body | {"n": 4}, body, body | {"seed": 4}]
            return first, *[await reply_to(engine, each) for each in later]

    first, again, alone, next_seed = asyncio.run(run())
    answers = [tuple(reply.token_ids) for reply in (first, *first.others)]
    assert [reply.index for reply in (first, *first.others)] == [0, 1, 2, 3]
    assert answers == [tuple(reply.token_ids) for reply in (again, *again.others)]
    assert answers[0] == tuple(alone.token_ids)
    assert len({*answers, tuple(next_seed.token_ids)}) == 5
    assert first.usage == replace(alone.usage, completion_tokens=48, cached_tokens=0)


@pytest.mark.parametrize("ending", ["cancel", "failure"])
def test_the_end_of_a_request_frees_all_its_choices(text_model, ending):
    async def run():
        async with running_engine(text_model, max_num_seqs=2) as engine:
            scheduler = engine.coordinator.scheduler
            body = chat("Hi", n=4, max_tokens=400, ignore_eos=True)
            doomed = asyncio.create_task(reply_to(engine, body))
            while not scheduler.stats.decode_steps:  # noqa: ASYNC110
                await asyncio.sleep(0)
            if ending == "cancel":
                doomed.cancel()
            else:
                engine._client.abort(scheduler.running[1].id, EyrieError("one choice failed"))
            with pytest.raises(asyncio.CancelledError if ending == "cancel" else EyrieError):
                await doomed
            await reply_to(engine, chat("Hi"))
            assert scheduler.stats.generation_tokens < 100
            assert_idle(scheduler)

    asyncio.run(run())


def test_each_choice_takes_a_place_in_the_queue(text_model):
    settings = Settings(max_num_seqs=2, max_waiting_requests=1)
    input_processor = InputProcessor(settings, make_plan(text_model)[0])
    assert (
        len(replies([chat("Hi", n=3)], text_model, input_processor=input_processor)[0].others) == 2
    )
    with pytest.raises(EyrieError, match=r"4 choices are wanted, but .* allow 3"):
        replies([chat("Hi", n=4)], text_model, input_processor=input_processor)


def test_an_admitted_request_keeps_its_places_until_it_starts_or_they_lapse(
    text_model, monkeypatch
):
    monkeypatch.setattr("eyrie.deploy.engine.engine._HOLD_S", 0.5)
    input_processor = InputProcessor(
        Settings(max_num_seqs=2, max_waiting_requests=1), make_plan(text_model)[0]
    )

    async def run():
        async with running_engine(text_model, input_processor=input_processor) as engine:
            await engine.admit(reading(chat("Hi", n=3)))
            with pytest.raises(BusyError):
                await reply_to(engine, chat("Hi"))
            await asyncio.sleep(0.6)
            for _ in range(2):
                await reply_to(engine, chat("Hi", n=3))

    asyncio.run(run())


def test_usage_counts_every_token_of_choices_that_end_unevenly(text_model):
    body = chat("Hi", n=32, temperature=2, max_tokens=60, stop_token_ids=list(range(12)))
    for reply in replies([body | {"seed": seed} for seed in range(12)], text_model, num_pages=1024):
        lengths = [len(choice.token_ids) for choice in (reply, *reply.others)]
        assert len(set(lengths)) > 5
        assert reply.usage.completion_tokens == sum(lengths)


def test_cancelling_a_reader_frees_its_request_and_spares_the_others(vision_model, drafter, oracle):
    async def run():
        async with running_engine(vision_model, drafter) as engine:
            scheduler = engine.coordinator.scheduler
            endless = chat(tiny.WIDE, max_tokens=400, ignore_eos=True)
            doomed = asyncio.create_task(reply_to(engine, endless))
            while not scheduler.stats.decode_steps:  # noqa: ASYNC110
                await asyncio.sleep(0)
            spared = asyncio.create_task(reply_to(engine, chat(tiny.WIDE)))
            doomed.cancel()
            oracle.assert_greedy((tiny.WIDE,), 12, (await spared).token_ids)
            assert scheduler.stats.generation_tokens < 100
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


def test_the_front_end_and_the_coordinator_exchange_only_plain_data(vision_model, drafter):
    """Every message is encoded and decoded on its way, as it would be between processes."""
    schema = {"type": "json_object", "schema": {"enum": ["one", "two"]}}
    bodies = [
        chat(
            tiny.WIDE,
            "?",
            n=2,
            temperature=1,
            seed=1,
            logprobs=True,
            top_logprobs=2,
            logit_bias={9: 1},
        ),
        chat("JSON", response_format=schema, frequency_penalty=1),
    ]
    bodies.append(chat("Hi", stop=replies([chat("Hi")], vision_model)[0].text[1:3]))

    def through_bytes(deliver, kind):
        def send(message):
            deliver(msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind))

        return send

    async def run():
        async with running_engine(vision_model, drafter) as engine:
            coordinator = engine.coordinator
            coordinator.send = through_bytes(coordinator.send, AddRequests | AbortRequest)
            coordinator.on_outputs = through_bytes(coordinator.on_outputs, list[RequestOutput])
            return [await reply_to(engine, body) for body in bodies]

    assert asyncio.run(run()) == replies(bodies, vision_model, drafter)


def test_a_request_that_is_aborted_while_its_grammar_compiles_never_runs(text_model):
    async def run():
        async with running_engine(text_model) as engine:
            processor = await engine.admit(
                reading(chat("Hi", response_format={"type": "json_object"}))
            )
            engine.coordinator.send(processor.message)
            engine.coordinator.send(AbortRequest(processor.message.requests[0].id))
            await asyncio.gather(*engine.coordinator._compilations)
            assert_idle(engine.coordinator.scheduler)
            assert engine.coordinator.scheduler.stats.prefix_cache_queries == 0

    asyncio.run(run())
