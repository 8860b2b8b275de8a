import asyncio

import psutil
import pytest

from eyrie.deploy.media.decoders import DecoderLimits, DecoderPool
from eyrie.models.errors import ImageError
from tests.kit.readers import FAULTY

LIMITS = DecoderLimits(memory_bytes=256 << 20, cpu_seconds=0.2)


async def ended(pid):
    async with asyncio.timeout(30):
        while psutil.pid_exists(pid):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def test_a_reader_answers_from_a_light_process_that_ends_with_the_context(capfd):
    async def main():
        async with DecoderPool().open(FAULTY, bytes(range(256)) * 4096, LIMITS) as decoder:
            assert await decoder.call(bytes, "cut", 9, 12) == b"\t\n\v"
            pid, has_torch = await decoder.call(tuple[int, bool], "describe")
        assert not has_torch
        await ended(pid)

    asyncio.run(main())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("crash", "its decoder crashed"),
        ("spin", "more than 0.2 s of processor time"),
        ("swell", "more than 256 MiB of memory"),
        ("stumble", "it is damaged: index out of range"),
    ],
)
def test_a_failure_leaves_the_file_beside_it_alone(method, message):
    async def main():
        pool = DecoderPool()
        async with pool.open(FAULTY, b"good", LIMITS) as good:
            with pytest.raises(ImageError, match=message):
                async with pool.open(FAULTY, b"bad", LIMITS) as bad:
                    await bad.call(int, method)
            assert await good.call(bytes, "cut", 0, 4) == b"good"

    asyncio.run(main())


def test_the_calls_for_a_file_share_its_time():
    async def main():
        async with DecoderPool().open(FAULTY, b"slow", LIMITS) as decoder:
            for _ in range(8):
                await decoder.call(type(None), "spin", 0.05)

    with pytest.raises(ImageError, match="processor time"):
        asyncio.run(main())


def test_a_decoder_that_hangs_idle_is_given_up():
    async def main():
        async with DecoderPool().open(FAULTY, b"x", DecoderLimits(wall_seconds=0.3)) as decoder:
            await decoder.call(int, "hang")

    with pytest.raises(ImageError, match=r"not decoded within 0\.3 s"):
        asyncio.run(main())


def test_files_wait_for_a_slot_which_cancelling_frees():
    async def decode(pool, data, pids):
        async with pool.open(FAULTY, data, LIMITS) as decoder:
            pids.put_nowait((await decoder.call(tuple[int, bool], "describe"))[0])
            await decoder.call(int, "hang")

    async def main():
        pool, pids = DecoderPool(num_at_once=1), asyncio.Queue()
        before = set(psutil.Process().children())
        first, second = (asyncio.create_task(decode(pool, data, pids)) for data in (b"x", b""))
        pid = await pids.get()
        assert [child.pid for child in set(psutil.Process().children()) - before] == [pid]
        first.cancel()
        await ended(pid)
        with pytest.raises(ImageError, match="it is empty"):
            await second

    asyncio.run(main())
