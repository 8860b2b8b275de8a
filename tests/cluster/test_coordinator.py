import asyncio
from dataclasses import replace

import pytest

from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.engine_messages import AddRequests, NewRequest
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import SamplerOutput
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.topology import DRAFTER, ENCODER, Address, WorkerInfo, count_stage_devices
from eyrie.deploy.engine.coordinator_client import CoordinatorClient
from tests.kit.simulation import make_request

LIMITS = SchedulerConfig(64, 4, 0, max_num_seqs=8, max_num_batched_tokens=4)


async def generate(coordinator, request, *has_text, **options):
    """Requests of one coordinator share a client, as they do in the front end."""
    coordinator.client = getattr(coordinator, "client", None) or CoordinatorClient(coordinator)
    message = AddRequests([NewRequest(request.id, request.token_ids, request.max_tokens)])
    async for output in coordinator.client.generate(message, *has_text, **options):
        if output.token_ids:
            yield output


class SilentPipeline:
    """Its workers never answer, so whatever it has been sent is in flight."""

    def __init__(self, stage_devices):
        stages = [WorkerInfo(Address("stage", n), "", 0, d) for n, d in enumerate(stage_devices)]
        self.workers, self.commands = [WorkerInfo(ENCODER, "", 0, "its own"), *stages], []
        self.send = self.commands.append

    async def receive(self):
        await asyncio.Event().wait()


@pytest.mark.parametrize(("devices", "expected"), [("aaa", 1), ("aab", 2), ("abc", 3)])
def test_one_batch_is_in_flight_for_each_distinct_device(devices, expected):
    async def run():
        pipeline = SilentPipeline(devices)
        outputs = generate(Coordinator(pipeline, LIMITS), make_request(*[0] * 40))
        reader = asyncio.ensure_future(anext(outputs))
        await asyncio.sleep(0)
        reader.cancel()
        return len(pipeline.commands)

    assert asyncio.run(run()) == expected


def test_stages_on_cores_of_their_own_count_as_devices():
    cores = {Address("stage", 0): {0}, Address("stage", 1): {1}, DRAFTER: {1}, ENCODER: ()}
    workers = [WorkerInfo(who, "", 0, "cpu", cores=frozenset(own)) for who, own in cores.items()]
    assert count_stage_devices(workers) == 2


def test_the_gpus_of_a_drafter_and_of_further_shards_do_not_split_the_batch():
    gpus = {Address("stage"): "cuda:0", Address("stage", shard=1): "cuda:1", DRAFTER: "cuda:2"}
    assert count_stage_devices([WorkerInfo(who, "", 0, gpu) for who, gpu in gpus.items()]) == 1


class InstantPipeline:
    def __init__(self):
        self.workers, self._results = [WorkerInfo(Address("stage"), "", 0, "")], asyncio.Queue()

    def send(self, batch):
        self._results.put_nowait(SamplerOutput(batch.id, [[seq.end] for seq in batch.seqs]))

    async def receive(self):
        await asyncio.sleep(0)
        return await self._results.get()


@pytest.fixture
def endless_intervals(monkeypatch):
    monkeypatch.setattr("eyrie.deploy.engine.coordinator_client._INTERVAL_PER_STREAM_S", 100)
    monkeypatch.setattr("eyrie.deploy.engine.coordinator_client._MAX_INTERVAL_S", 100)


class PacedPipeline(InstantPipeline):
    """A step lasts until every reader has had its turn."""

    async def receive(self):
        for _ in range(8):
            await asyncio.sleep(0)
        return await super().receive()


def chunk_sizes(are_streamed, config=LIMITS):
    async def read(coordinator, first_token, is_streamed):
        request = make_request(first_token, max_tokens=12)
        outputs = generate(coordinator, request, is_streamed=is_streamed)
        return [len(output.token_ids) async for output in outputs]

    async def run():
        coordinator = Coordinator(PacedPipeline(), config)
        async with asyncio.timeout(30):
            return await asyncio.gather(*(read(coordinator, *r) for r in enumerate(are_streamed)))

    return asyncio.run(run())


@pytest.mark.parametrize("num_whole_replies", [0, 3])
def test_a_lone_stream_gets_each_steps_tokens(endless_intervals, num_whole_replies):
    assert chunk_sizes([True] + [False] * num_whole_replies)[0] == [1] * 12


def test_queued_and_finished_streams_delay_nobody(endless_intervals):
    assert chunk_sizes([True] * 3, replace(LIMITS, max_num_seqs=1)) == [[1] * 12] * 3


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("count", [2, 32])
def test_tokens_of_many_gather_but_the_first_and_last_never_wait(
    endless_intervals, count, is_streamed
):
    for sizes in chunk_sizes([is_streamed] * count):
        assert (sizes[0], sum(sizes)) == (1, 12) and len(sizes) <= 4


def with_another_stream(coordinator):
    coordinator.client = CoordinatorClient(coordinator)
    coordinator.client._decoding[True].add(None)
    return coordinator


def test_no_token_waits_until_there_is_text(endless_intervals):
    async def run():
        sizes, request = [], make_request(0, max_tokens=30)
        outputs = generate(
            with_another_stream(Coordinator(InstantPipeline(), LIMITS)),
            request,
            lambda _: len(sizes) > 2,
        )
        async for output in outputs:
            sizes.append(len(output.token_ids))
        return sizes

    assert len(asyncio.run(run())) == 4


def test_tokens_that_gathered_are_sent_even_if_no_more_come():
    async def run():
        pipeline = InstantPipeline()
        send, pipeline.send = pipeline.send, lambda batch: batch.id < 3 and send(batch)
        coordinator = with_another_stream(Coordinator(pipeline, LIMITS))
        coordinator.scheduler.add(make_request(1, max_tokens=9))
        outputs = generate(coordinator, make_request(0, max_tokens=9))
        async with asyncio.timeout(30):
            tokens = []
            while len(tokens) < 3:
                tokens += (await anext(outputs)).token_ids
            return tokens

    assert asyncio.run(run()) == [1, 2, 3]


def test_a_failure_right_after_a_token_reaches_the_reader():
    async def run():
        pipeline = InstantPipeline()
        send, pipeline.send = pipeline.send, lambda batch: send(batch) if batch.id < 1 else 1 / 0
        outputs = generate(Coordinator(pipeline, LIMITS), make_request(0))
        assert (await anext(outputs)).token_ids == [1]
        with pytest.raises(WorkerLostError, match="ZeroDivisionError"):
            await asyncio.wait_for(anext(outputs), 30)

    asyncio.run(run())


def test_a_batch_that_cannot_be_sent_fails_its_readers_and_the_health_check():
    async def run():
        pipeline = SilentPipeline("a")
        pipeline.send = lambda command: 1 / 0
        coordinator = Coordinator(pipeline, LIMITS)
        with pytest.raises(WorkerLostError, match="ZeroDivisionError"):
            await anext(generate(coordinator, make_request(0)))
        with pytest.raises(WorkerLostError):
            coordinator.check_health()

    asyncio.run(run())


def test_a_scheduler_that_keeps_raising_still_fails_its_readers():
    async def run():
        coordinator = Coordinator(InstantPipeline(), LIMITS)
        coordinator.scheduler.apply = coordinator.scheduler.finish = lambda _: 1 / 0
        with pytest.raises(WorkerLostError, match="ZeroDivisionError"):
            await asyncio.wait_for(anext(generate(coordinator, make_request(0))), 5)
        with pytest.raises(ZeroDivisionError):
            await coordinator._supervisor

    asyncio.run(run())
