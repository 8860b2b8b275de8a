import heapq
import random
from itertools import count

import pytest

from eyrie.cluster.errors import RequestError
from eyrie.cluster.messages import SamplerOutput
from eyrie.cluster.scheduler.config import CacheGroup, SchedulerConfig
from eyrie.cluster.scheduler.scheduler import Scheduler
from tests.kit.rig import assert_idle
from tests.kit.simulation import BROKEN, IMAGE_BYTES, Simulation, expected_output, make_request


def simulation(seed=0, **options):
    return Simulation(random.Random(seed), **options)


def finish(run, *requests, **options):
    run.run(**options)
    assert_idle(run.scheduler)
    for request in requests:
        assert run.outputs[request.id] == expected_output(request)


def test_requests_for_one_image_share_one_encoding():
    run = simulation()
    finish(run, *(run.add(make_request(token, b"A")) for token in range(5)))
    stats = run.scheduler.stats
    assert run.encodings == [b"A"]
    assert (stats.encoder_cache_misses, stats.encoder_cache_hits) == (1, 4)


def test_others_go_on_while_an_image_is_encoded():
    run = simulation(encoder_cache_bytes=2 * IMAGE_BYTES)
    finish(run, run.add(make_request(b"A")))
    slow = run.add(make_request(0, 1, 0, b"B"))
    others = [run.add(make_request(1, b"A")), run.add(make_request(1, 1))]
    run.run(stalled=["encoding"])
    assert [run.outputs[other.id] for other in others] == [expected_output(o) for o in others]
    assert slow.num_scheduled == 3  # up to its image
    finish(run, slow)


def test_a_client_that_asks_again_waits_for_no_long_chunk():
    run = simulation(max_num_batched_tokens=32, num_pages=200)
    first = run.add(make_request(0, max_tokens=3))
    while not first.num_output_tokens:
        run.step()
    long = run.add(make_request(*[1] * 200, max_tokens=1))
    while not first.is_finished:
        run.step()
    run.step()
    second = run.add(make_request(0, 0))
    while not second.num_output_tokens:
        run.step()
    assert max(len(seq.token_ids) for batch in run.batches for seq in batch.seqs) == 4
    assert long.num_scheduled < 50
    finish(run, first, second, long)


def test_a_long_prompt_takes_short_turns_beside_a_stream_and_long_ones_alone():
    run = simulation(max_num_batched_tokens=32)
    stream = run.add(make_request(0, max_tokens=6))
    while not stream.num_output_tokens:
        run.step()
    finish(run, stream, run.add(make_request(*[1] * 110, max_tokens=1)))
    chunks = {(len(batch.seqs), len(batch.seqs[-1].token_ids)) for batch in run.batches}
    assert {size for count, size in chunks if count == 2} == {4}
    assert (1, 32) in chunks


def test_a_prompt_takes_short_turns_while_a_stream_is_in_another_batch():
    run = simulation(max_num_batched_tokens=32, num_devices=2)
    stream = run.add(make_request(0, max_tokens=60))
    while not stream.num_output_tokens:
        run.step()
    finish(run, stream, run.add(make_request(*[1] * 40, max_tokens=1)))
    assert max(len(seq.token_ids) for batch in run.batches for seq in batch.seqs) == 4


def test_the_least_recently_used_image_is_evicted():
    run = simulation(encoder_cache_bytes=2 * IMAGE_BYTES, enable_prefix_caching=False)
    for digest in b"A", b"B", b"A", b"C", b"A", b"B":
        finish(run, run.add(make_request(digest)))
    assert run.encodings == [b"A", b"B", b"C", b"B"]


def test_an_image_inside_a_prefix_hit_is_not_encoded():
    run = simulation()
    for parts in (b"A", 0, 0, 0), (b"B",), (b"A", 0, 0, 1):
        finish(run, run.add(make_request(*parts)))
    assert run.encodings == [b"A", b"B"]


def test_an_image_whose_requests_left_is_never_started():
    run = simulation(encoder_cache_bytes=3 * IMAGE_BYTES)
    first, second = run.add(make_request(b"A")), run.add(make_request(b"B"))
    run.run(stalled=["encoding"])
    run.scheduler.finish(second)
    finish(run, first)
    assert run.encodings == [b"A"]


def test_an_image_that_cannot_be_encoded_is_tried_once_for_all_who_wait():
    run = simulation()
    for token in range(3):
        run.add(make_request(0, BROKEN, 0, 0, token))
    finish(run)
    assert run.encodings == [BROKEN]


def test_an_image_that_cannot_be_encoded_fails_only_its_own_requests():
    run = simulation()
    bad, good = run.add(make_request(0, BROKEN)), run.add(make_request(0, b"A"))
    finish(run, good)
    assert list(run.errors) == [bad.id]


@pytest.mark.parametrize("seed", range(20))
def test_a_late_eviction_does_not_delete_an_image_that_came_back(seed):
    run = simulation(
        seed, encoder_cache_bytes=IMAGE_BYTES, enable_prefix_caching=False, num_devices=3
    )
    requests = [run.add(make_request(0, digest)) for digest in (b"A", b"B", b"A")]
    while run.step(stalled=["encoder"]) or run.step():  # the encoder hears everything last
        pass
    finish(run, *requests)
    assert run.encodings == [b"A", b"B", b"A"]


@pytest.mark.parametrize("drafter", [None, "text", "images"])
def test_two_image_requests_all_finish_in_a_cache_of_one_and_a_half(drafter):
    run = simulation(drafter=drafter, num_devices=2)
    requests = [run.add(make_request(bytes([n]), bytes([n + 100]))) for n in range(8)]
    finish(run, *requests, max_steps=600)


@pytest.mark.parametrize(
    ("too_big", "largest", "cause"),
    [
        ({"max_tokens": 12}, {"max_tokens": 11}, "17 tokens of KV cache, which holds 16"),
        ({"image_bytes": 151}, {"image_bytes": 150}, "151 bytes of encoder cache, which holds 150"),
    ],
)
def test_what_could_never_fit_is_refused_and_blocks_nobody(too_big, largest, cause):
    run = simulation(num_pages=8)
    with pytest.raises(RequestError, match=cause) as refusal:
        run.add(make_request(b"A", **too_big))
    assert refusal.value.status == 400
    finish(run, run.add(make_request(b"A", **largest)))


@pytest.mark.parametrize("byte", range(32))
def test_digests_one_byte_apart_share_no_page_from_the_image_on(byte):
    run = simulation()
    near = bytes(at == byte for at in range(32))
    requests = [make_request(0, 1, 0, 1, 0, 1, d, 1, 1, 1) for d in (bytes(32), near, bytes(32))]
    for request in requests:
        finish(run, run.add(request))
    # The third page ends before the image, but its last drafter input is the image's first.
    assert [request.num_cached_tokens for request in requests] == [0, 4, 12]


def test_a_page_is_shared_only_once_the_drafter_has_written_it():
    run = simulation(drafter="text", num_devices=2)
    first = run.add(make_request(*[0] * 9))
    run.run(stalled=["drafter"])
    second = run.add(make_request(*[0] * 9))
    run.run(stalled=["drafter"])
    assert not second.page_tables
    finish(run, first, second)
    assert second.num_cached_tokens == 8


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    run = simulation()
    alike = [run.add(make_request(b"A", 0, 0, 0, 0, token)) for token in range(3)]
    other = run.add(make_request(1, 1, 1))
    run.run(stalled=["encoding"])
    assert run.outputs[other.id] == expected_output(other)  # it passes those that wait
    finish(run, *alike)
    late = run.add(make_request(b"A", 0, 0, 0, 0, 3))
    finish(run, late)
    assert [request.num_cached_tokens for request in alike] == [0, *2 * [late.num_cached_tokens]]
    assert late.num_cached_tokens > 0


def test_a_request_stops_waiting_for_a_prefix_when_its_maker_leaves():
    run = simulation()
    first, second = (run.add(make_request(b"A", 0, 0, token)) for token in range(2))
    run.run(stalled=["encoding"])
    run.scheduler.finish(first)
    finish(run, second)


def test_a_later_turn_reuses_the_pages_of_the_answer():
    run = simulation(drafter="text")
    first = run.add(make_request(0, 1, max_tokens=9))
    finish(run, first)
    second = run.add(make_request(*first.token_ids, 1))
    finish(run, second)
    assert second.num_cached_tokens == 10


def test_the_youngest_request_is_preempted_and_loses_nothing():
    run = simulation(num_pages=12)
    old, young = run.add(make_request(0, max_tokens=20)), run.add(make_request(1, max_tokens=20))
    while not run.scheduler.stats.preemptions:
        assert run.step()
    assert (run.scheduler.running, list(run.scheduler.waiting)) == ([old], [young])
    finish(run, old, young)


def test_a_long_prompt_does_not_stall_a_decoding_request():
    run = simulation(max_num_batched_tokens=4)
    long, short = run.add(make_request(b"A", *[0] * 60)), run.add(make_request(1, max_tokens=12))
    while not run.outputs[short.id]:
        run.step(stalled=["encoding"])
    run.batches.clear()
    finish(run, long, short)
    assert all(batch.seqs[0].request_id == short.id for batch in run.batches[:11])


def test_drafts_do_not_starve_a_prompt_or_a_decoding_request():
    run = simulation(drafter="text", num_pages=2000, max_num_seqs=9)
    decoding = [run.add(make_request(n, max_tokens=300)) for n in range(8)]
    while not all(run.outputs[request.id] for request in decoding):
        run.step()
    run.batches.clear()
    late = run.add(make_request(*[0] * 40))
    while not run.outputs[late.id]:
        run.step()
    assert len(run.batches) <= 12  # a quarter of 16 tokens per step
    assert all(len(batch.seqs) >= 8 for batch in run.batches)


@pytest.mark.parametrize("budget", [2, 3, 8])
def test_a_prompt_advances_even_when_decoding_could_fill_the_budget(budget):
    run = simulation(drafter="text", num_pages=2000, max_num_seqs=9, max_num_batched_tokens=budget)
    for n in range(8):
        run.add(make_request(n, max_tokens=300))
    late = run.add(make_request(*[0] * 8))
    while not run.outputs[late.id]:
        run.step()
    assert len(run.batches) <= 16


def time_through(num_stages, requests, **scheduler_config):
    """On a virtual clock, with stages that each take one tick for any batch."""
    scheduler_config = {"max_num_seqs": 64, "max_num_batched_tokens": 64} | scheduler_config
    scheduler = Scheduler(SchedulerConfig(1024, 4, 0, **scheduler_config), num_devices=num_stages)
    for request in requests:
        scheduler.add(request)
    now, num_batches, free_at, arrivals, command = 0, 0, [0] * num_stages, [], count()
    while True:
        for batch in scheduler.schedule():
            clock, num_batches = now, num_batches + 1
            for stage in range(num_stages):
                clock = free_at[stage] = max(clock, free_at[stage]) + 1
            sampler_output = SamplerOutput(
                batch.id, [[0] if seq.sampling else [] for seq in batch.seqs]
            )
            heapq.heappush(arrivals, (clock, next(command), sampler_output))
        if not arrivals:
            assert_idle(scheduler)
            return now, num_batches
        now, _, sampler_output = heapq.heappop(arrivals)
        scheduler.apply(sampler_output)


@pytest.mark.parametrize("num_stages", [2, 4, 8])
def test_with_enough_requests_the_stages_finish_a_batch_every_tick(num_stages):
    requests = [make_request(n, max_tokens=100) for n in range(2 * num_stages)]
    ticks, num_batches = time_through(num_stages, requests)
    assert num_batches / ticks > 0.95
    assert ticks < 1.05 * 100 * num_stages


@pytest.mark.parametrize(
    ("num_stages", "num_requests", "sizes"), [(1, 48, [48]), (2, 46, [23] * 2), (2, 48, [16] * 3)]
)
def test_a_crowded_pipeline_keeps_a_batch_queued(num_stages, num_requests, sizes):
    scheduler = Scheduler(SchedulerConfig(1024, 4, 0, 64, 64), num_devices=num_stages)
    for number in range(num_requests):
        scheduler.add(make_request(number, max_tokens=9))
    for batch in scheduler.schedule():
        scheduler.apply(SamplerOutput(batch.id, [[0]] * len(batch.seqs)))
    assert [len(batch.seqs) for batch in scheduler.schedule()] == sizes


def test_one_prompts_chunks_follow_each_other_down_the_pipeline():
    assert time_through(4, [make_request(*[0] * 640, max_tokens=1)]) == (13, 10)


@pytest.mark.parametrize("drafter", [None, "text"])
def test_a_sliding_window_serves_a_request_far_longer_than_the_cache(drafter):
    run = simulation(
        num_pages=12,
        max_num_batched_tokens=4,
        drafter=drafter,
        cache_groups=(CacheGroup(window=6),),
    )
    finish(run, run.add(make_request(*[0, 1] * 100, max_tokens=200)))
    assert run.scheduler.stats.preemptions == 0


def test_only_the_full_attention_group_keeps_a_long_requests_pages():
    run = simulation(num_pages=80, cache_groups=(CacheGroup(), CacheGroup(window=4)))
    request = run.add(make_request(*[0] * 100, max_tokens=20))
    while len(request.token_ids) < 110:
        run.step()
    assert run.scheduler.kv_cache.num_held <= 55 + 4
    finish(run, request)


def test_a_prefix_hit_needs_only_the_pages_in_the_window():
    run = simulation(num_pages=12, max_num_batched_tokens=4, cache_groups=(CacheGroup(window=4),))
    first = run.add(make_request(*[0] * 60, max_tokens=1))
    finish(run, first)
    follow_up, shorter = make_request(*first.token_ids, 1), make_request(*[0] * 11)
    for request in follow_up, shorter:
        finish(run, run.add(request))
    assert (follow_up.num_cached_tokens, shorter.num_cached_tokens) == (60, 0)


def test_a_waiting_request_does_not_take_the_pages_that_a_window_frees_in_prefill():
    run = simulation(num_pages=16, cache_groups=(CacheGroup(window=4),))
    finish(run, run.add(make_request(*[0] * 200)), run.add(make_request(*[1] * 16)))
    stats = run.scheduler.stats
    assert (stats.preemptions, stats.prefix_cache_queries) == (0, 216)


def test_the_queue_time_ends_when_a_request_first_starts():
    run = simulation()
    run.add(make_request(*[0] * 40))
    run.step()
    run.lose_workers()
    run.step()
    first, again = run.scheduler.take_started()
    assert again.scheduled.queue_time_s == first.scheduled.queue_time_s


def test_a_page_is_shared_only_if_the_tokens_in_its_lookahead_are_the_same():
    run = simulation(drafter="text", lookahead=3)
    finish(run, run.add(make_request(*[0] * 9)))
    same, other = make_request(*[0] * 7, 1), make_request(*[0] * 6, 1, 1)
    finish(run, run.add(same), run.add(other))
    assert (same.num_cached_tokens, other.num_cached_tokens) == (4, 2)


def test_images_within_one_lookahead_are_refused_unless_they_fit_the_cache_together():
    run = simulation(drafter="images", lookahead=3)
    finish(run, run.add(make_request(b"A", 0, 0, b"B")), run.add(make_request(b"A", b"A")))
    with pytest.raises(RequestError, match=r"2 adjacent images.* need 200 bytes"):
        run.add(make_request(b"A", 0, b"B"))
