import asyncio
from functools import cache

import pytest
from PIL import Image

from eyrie.cluster.errors import RequestError, SettingsError
from eyrie.cluster.setting_groups import VideoSampling
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine.memory_budget import MemoryBudget
from eyrie.deploy.media import frame_cache
from eyrie.deploy.media.decoders import DecoderPool
from eyrie.deploy.media.file_cache import FileCache
from eyrie.deploy.media.video_fit import Sampling
from eyrie.models.media.clip import unpack_frames
from tests.kit.marks import slow
from tests.kit.oracle import assert_same
from tests.kit.rig import (
    Rig,
    Scripted,
    admit,
    chat,
    make_plan,
    message,
    output,
    reply_to,
    running_engine,
)
from tests.kit.tiny import WIDE, to_file
from tests.kit.video_oracle import Video, VideoOracle
from tests.kit.videos import counting, decode_all, frame_list, number_of, video_part, write_video

CLIP = Video(write_video(counting(35)))  # 3.5 s
STILLS = [to_file(Image.fromarray(frame)) for frame in counting(5)]
QWEN_MARKER = "<|vision_start|><|video_pad|><|vision_end|>"


def asking(*parts, **sampling):
    """The fields of a request. A dictionary among the parts is passed as it is."""
    parts = [video_part(part) if isinstance(part, Video) else part for part in parts]
    content = [p if isinstance(p, dict) else message(p)["content"][0] for p in parts]
    return {
        "messages": [{"role": "user", "content": content}],
        "media_io_kwargs": {"video": sampling},
    }


def numbers_in(request):
    groups = (unpack_frames(image.data, image.num_frames) for image in request.images)
    return [number_of(frame) for group in groups for frame in group]


@cache
def oracle_of(model, family):
    if family == "smolvlm":
        return VideoOracle(model, "<video>")
    return VideoOracle(model, QWEN_MARKER, fps=2, cap_pixels_per_frame=True)


@pytest.fixture
def opened(monkeypatch):
    """The files that a decoder has been started for."""
    files, open_file = [], DecoderPool.open

    def spy(pool, reader, data, limits):
        files.append(data)
        return open_file(pool, reader, data, limits)

    monkeypatch.setattr(DecoderPool, "open", spy)
    return files


@pytest.mark.parametrize(
    "family", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", slow("qwen3_vl_moe")]
)
def test_a_clip_has_transformers_prompt_and_logits(model_of, family):
    """In chunks that end inside frames, across stages, and with drafts that are partly wrong."""
    oracle, parts = oracle_of(model_of(family), family), ("See", CLIP, "and", WIDE, "?")
    if family == "smolvlm":  # its processor cannot take both at once
        parts = ("See", CLIP, "?")
    prompt, answer = oracle.inputs(*parts).input_ids[0].tolist(), oracle.greedy(parts, 7)[0]
    drafter = Scripted(prompt + answer, wrong_at=2)
    rig = Rig(model_of(family), drafter, [2], max_num_batched_tokens=11)
    request = rig.add(**asking(*parts), max_tokens=7)
    assert request.token_ids == prompt
    rig.run()
    assert (output(request), rig.stats.decode_steps) == (answer, 2)
    verified = [row for logits in rig.logits for row in logits[:3]]
    for ours, theirs in zip(verified, oracle.forward(parts, answer[:-1])[0][-7:], strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    "family", ["idefics3", *map(slow, ["gemma4", "inkling_mm_model", "llama4", "mistral3"])]
)
def test_another_model_gets_the_frames_as_images_of_low_detail(model_of, family):
    rig, frames = Rig(model_of(family), enable_prefix_caching=False), decode_all(CLIP)[0]
    first, last = (message(to_file(Image.fromarray(frames[at])))["content"][0] for at in (0, 34))
    first["image_url"]["detail"] = last["image_url"]["detail"] = "low"
    by_hand = "Frame at 0.0 s:", first, "\nFrame at 3.4 s:", last, "\n", "?"
    for fields in asking(CLIP, "?", num_frames=2), asking(*by_hand):
        rig.answer(**fields, max_tokens=1)
    assert_same(*rig.logits)


@pytest.mark.parametrize("family", ["qwen2_5_vl", slow("qwen3_5")])
def test_a_second_question_decodes_and_encodes_nothing(model_of, family, opened):
    rig, salt = Rig(model_of(family)), {"cache_salt": "second question"}
    rig.answer(**asking(CLIP, "What is it that moves?"), **salt, max_tokens=1)
    num_misses = rig.stats.encoder_cache_misses
    same_start = rig.add(**asking(CLIP, "Why?"), **salt, max_tokens=1)
    rig.answer(**asking("Now look again:", CLIP), **salt, max_tokens=1)
    assert same_start.num_cached_tokens > same_start.images[-1].positions[0]
    assert (len(opened), rig.stats.encoder_cache_misses) == (1, num_misses)


def test_the_same_frames_at_another_rate_share_no_pages(model_of):
    """Qwen2.5-VL has their times only in its positions."""
    rig, part = Rig(model_of("qwen2_5_vl")), video_part(frame_list(STILLS))
    rig.answer(**asking(part, "?"), max_tokens=1)
    faster = rig.add(**asking(part, "?", fps=4), max_tokens=1)
    rig.run()
    assert numbers_in(faster) == [0, 1, 2, 3, 4]
    assert faster.num_cached_tokens <= faster.images[0].positions[0]
    assert faster.grids[0][3:] == (0, 2, 4)


def test_a_clip_outlasts_lost_workers_in_a_cache_of_two_groups(model_of, drafter, opened):
    model, parts = model_of("qwen2_5_vl"), (CLIP, "?")
    group_bytes = admit(make_plan(model)[1], **asking(*parts)).images[0].num_bytes
    rig = Rig(model, drafter, max_num_batched_tokens=8, encoder_cache_bytes=2 * group_bytes)
    request = rig.add(**asking(*parts))
    opened.clear()
    while request.num_scheduled <= request.images[1].positions[0]:
        rig.step()
    rig.lose_workers()
    rig.run()
    oracle_of(model, "qwen2_5_vl").assert_greedy(parts, 12, output(request))
    assert not opened


def test_frames_get_smaller_and_then_fewer_to_fit_the_context(model_of):
    inputs = make_plan(model_of("qwen3_vl"))[1]
    whole, tight = (admit(inputs, **asking(CLIP, text)) for text in ("?", "?" * 440))
    assert tight.num_prompt_tokens <= 512 - 12 and tight.images[0].is_scaled_down
    assert len(tight.images) < len(whole.images) and not whole.images[0].is_scaled_down
    assert len(tight.images[0].positions) < len(whole.images[0].positions)
    assert (numbers_in(tight)[0], numbers_in(tight)[-1]) == (0, 34)
    with pytest.raises(RequestError, match="maximum context length is 512"):
        admit(inputs, **asking(CLIP, "?" * 495))


@pytest.mark.parametrize("family", ["qwen2_5_vl", slow("qwen3_vl"), slow("smolvlm")])
def test_a_clip_of_one_frame(model_of, family):
    rig = Rig(model_of(family))
    assert rig.answer(**asking(Video(write_video(counting(1)))), max_tokens=1)


@pytest.mark.parametrize(("fps", "count"), [(1, 4), ([1.0, 1.0], 4), ([], 7)])
def test_qwens_spelling_of_the_rate(vision_model, fps, count):
    fields = asking(CLIP) | {"mm_processor_kwargs": {"fps": fps, "do_sample_frames": True}}
    assert len(admit(make_plan(vision_model)[1], **fields).images) == count


def test_a_prompt_that_is_cut_keeps_its_video(model_of):
    inputs = make_plan(model_of("qwen2_5_vl"))[1]
    request = admit(inputs, **asking(CLIP, "?"), truncate_prompt_tokens=36)
    assert request.images and request.num_prompt_tokens <= 36


def test_max_pixels_bounds_a_frame(model_of):
    inputs = make_plan(model_of("qwen2_5_vl"))[1]
    request = admit(inputs, **asking(video_part(CLIP, max_pixels=6 * 64)))
    assert request.images[0].grid[:2] == (2, 3)


def test_two_videos_share_the_room_and_their_frames_count_once(vision_model):
    request = admit(make_plan(vision_model)[1], **asking(CLIP, "or", CLIP, num_frames=32))
    numbers = numbers_in(request)
    assert 300 < request.num_prompt_tokens <= 512 - 12 and numbers.count(34) == 2
    assert abs(2 * numbers.index(34) + 2 - len(numbers)) <= 2

    budget = MemoryBudget(1 << 30)
    first, second = budget.holding([request]), budget.holding([request])
    alone, of_tokens = budget.count_bytes([request]), 40 * request.num_prompt_tokens
    first.__enter__()
    with second:
        assert budget.used_bytes == alone + of_tokens
        first.__exit__(None, None, None)
        assert budget.used_bytes == alone
    assert budget.used_bytes == 0


def test_the_cache_drops_the_least_recent_and_skips_what_could_never_fit():
    files = FileCache(25_000)
    for key, num_bytes in ("a", 10_000), ("b", 10_000), ("huge", 30_000), ("c", 10_000):
        files.put(key, key, num_bytes)
        files.get("a")
    assert list(map(files.get, ["a", "b", "huge", "c"])) == ["a", None, None, "c"]


@pytest.mark.parametrize(
    ("server", "request_", "expected"),
    [
        ({}, {}, (32, None, False)),
        ({}, {"num_frames": -1, "fps": 5}, (32, 5, False)),
        ({"num_frames": 64}, {}, (64, None, True)),
        ({"num_frames": 64}, {"fps": 1}, (64, 1, False)),
        ({"num_frames": -1}, {}, (768, None, False)),
        ({"num_frames": 64, "fps": 1}, {"num_frames": 8}, (8, None, True)),
    ],
)
def test_a_requests_sampling_replaces_the_servers_within_its_limit(server, request_, expected):
    settings = Settings.parse({"media-io-kwargs": {"video": server}})
    assert Sampling.resolve(settings.media_io_kwargs.video, VideoSampling(**request_)) == expected


def test_a_misspelt_setting_is_named():
    with pytest.raises(SettingsError, match=r"video\.num_frame: .*did you mean 'num_frames'"):
        Settings.parse({"media-io-kwargs.video.num_frame": 8})


@pytest.mark.parametrize(
    ("fields", "sentence", "code"),
    [
        (asking(*[CLIP] * 5), "5 videos; --limit-mm-per-prompt allows 4", "too_many_videos"),
        (asking(CLIP, num_frames=33), "33, and --media-io-kwargs allows at most 32", None),
        (asking(CLIP, fps=[1, 2]), "share one rate", None),
        (asking(video_part(CLIP, min_pixels=64)), "only for images", "invalid_value"),
        (asking(CLIP, fps=0), r"media_io_kwargs\.video\.fps", None),
        (asking(WIDE, video_part("/a.mp4")), "video 1 .*files are not read", "invalid_video_url"),
        (asking(video_part(frame_list([b""] * 769))), "769 frames", "invalid_video_url"),
        (asking(Video(CLIP[:-300])), "video 1 cannot be used: it is damaged", "video_parse_error"),
        (
            asking(video_part(frame_list([STILLS[0], to_file(Image.new("RGB", (9, 8)))]))),
            "frame 2 has 9x8 pixels, and frame 1 has 48x32",
            "video_parse_error",
        ),
    ],
)
def test_a_refusal_names_its_cause(vision_model, fields, sentence, code):
    with pytest.raises(RequestError, match=sentence) as refusal:
        admit(make_plan(vision_model)[1], **fields)
    assert refusal.value.status == 400 and code in (None, refusal.value.code)


def test_a_text_model_refuses_a_video_by_name(text_model):
    with pytest.raises(RequestError, match="is a text model and takes no videos"):
        admit(make_plan(text_model)[1], **asking(CLIP))


def test_other_requests_go_on_while_a_decoder_hangs(vision_model, monkeypatch, opened):
    monkeypatch.setattr(frame_cache, "_VIDEO_READER", "tests.kit.readers:HangingVideoReader")

    async def main():
        async with running_engine(vision_model) as engine:
            stuck = asyncio.create_task(reply_to(engine, chat(**asking(CLIP), cache_salt="stuck")))
            while not opened:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert (await reply_to(engine, chat(WIDE, "?"))).text and not stuck.done()
            stuck.cancel()

    asyncio.run(main())
