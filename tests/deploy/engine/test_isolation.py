"""What requests share: the prefix and image caches, and the memory that they wait in."""

import asyncio
import gc
import json
import tracemalloc

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.deploy.media import layouts
from tests.kit.killable import serving, until
from tests.kit.rig import Rig, chat, output
from tests.kit.routed import CHAT
from tests.kit.tiny import WIDE, image

MB = 1 << 20


def test_only_requests_with_one_salt_share_pages_images_and_layouts(vision_model, monkeypatch):
    rig, file, decoded, decode = Rig(vision_model), image(31), [], layouts.decode_image
    monkeypatch.setattr(layouts, "decode_image", lambda *a: decoded.append(a) or decode(*a))
    requests = []
    for salt in None, "ann", "bo", "ann", None:
        requests.append(rig.add("A long secret", file, "?", cache_salt=salt))
        rig.run()
    assert [bool(request.num_cached_tokens) for request in requests] == [False] * 3 + [True] * 2
    assert (rig.stats.encoder_cache_misses, len(decoded)) == (3, 3)
    assert len({tuple(output(request)) for request in requests}) == 1


def test_prefix_caching_can_be_turned_off(text_model):
    scheduler_config = PipelinePlan.build(
        Settings(model=str(text_model), enable_prefix_caching=False)
    ).scheduler_config
    rig = Rig(text_model, enable_prefix_caching=scheduler_config.enable_prefix_caching)
    rig.answer("The same long prompt")
    again = rig.add("The same long prompt")
    rig.run()
    assert again.num_cached_tokens == 0


def photo_request(number):
    return json.dumps(chat(WIDE + bytes([number]) * MB)).encode()


def test_waiting_requests_hold_one_copy_of_a_file_and_are_bounded_by_bytes(vision_model):
    async def run():
        async with serving(vision_model, request_memory_bytes=8 * MB) as (engine, http):
            scheduler, bodies = engine.coordinator.scheduler, [*map(photo_request, range(8))]
            await http.post(CHAT, json=chat(WIDE))
            engine.coordinator.pipeline.fate = lambda _: True
            tracemalloc.start()
            held = []
            for body in bodies[:7]:
                held.append(asyncio.create_task(http.post(CHAT, content=body)))
                await until(lambda: len(scheduler.waiting) + len(scheduler.running) == len(held))
            gc.collect()
            num_bytes, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert 7 * MB < engine.memory.used_bytes < num_bytes < 8.5 * MB

            refusal = await http.post(CHAT, content=bodies[7])
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert "--request-memory-bytes" in refusal.text
            assert (await http.post(CHAT, content=bytes(9 * MB))).status_code == 413
            for task in held:
                task.cancel()
            await until(lambda: engine.memory.used_bytes == 0)

    asyncio.run(run())


def test_a_stalled_upload_takes_no_place_and_ends(text_model, monkeypatch):
    async def stalling():
        yield b"{"
        started.append(None)
        await asyncio.Future()

    async def run():
        async with serving(text_model, max_waiting_requests=0) as (_, http):
            stalled = [asyncio.create_task(http.post(CHAT, content=stalling())) for _ in range(5)]
            await until(lambda: len(started) == 5)
            assert (await http.post(CHAT, json=chat("Hi"))).status_code == 200
            for task in stalled:
                task.cancel()
            monkeypatch.setattr("eyrie.deploy.api.http.STALL_S", 0.01)
            assert (await http.post(CHAT, content=stalling())).status_code == 408

    started = []
    asyncio.run(run())
