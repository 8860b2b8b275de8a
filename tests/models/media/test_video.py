from fractions import Fraction

import av
import numpy as np
import pytest
from msgspec import msgpack
from PIL import Image

from eyrie.models.errors import ImageError
from eyrie.models.media import clip as clips
from eyrie.models.media import video
from eyrie.models.media.clip import Clip, unpack_frames
from eyrie.models.media.frame_list import FrameListReader
from eyrie.models.media.kinds import is_video
from eyrie.models.media.video import VideoReader
from tests.kit.images import patchwork, save
from tests.kit.videos import counting, decode_all, number_of, write_video

FRAMES = counting(36)
OPEN_GOP = {"x264-params": "open-gop=1:keyint=8:bframes=3:b-adapt=0:scenecut=0"}
FORMS = {
    "mp4 with its index at the end": {"g": "8"},
    "open groups of pictures": OPEN_GOP,
    "fragmented mp4": {"muxing": {"movflags": "frag_keyframe+empty_moov"}, "is_streamed": True},
    "mov in hevc with sound": {"container": "mov", "codec": "libx265", "has_sound": True},
    "ten bits": {"codec": "libx265", "pix_fmt": "yuv420p10le"},
    "streamed webm": {"container": "webm", "codec": "libvpx", "is_streamed": True, "g": "8"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "deadline": "realtime"},
    "matroska": {"container": "matroska", "g": "8"},
}


def read(data, indices):
    reader = VideoReader(data)
    clip = reader.probe()
    return list(reader.frames(indices, clip.width, clip.height))


@pytest.mark.parametrize("options", FORMS.values(), ids=FORMS)
def test_the_sampled_frames_are_those_of_decoding_them_all(options):
    data = write_video(FRAMES, fps=30, **options)
    assert is_video(data) and VideoReader(data).probe() == Clip(48, 32, 36, 30)
    expected = decode_all(data)[0].transpose(0, 3, 1, 2)
    for indices in [*([first, 35] for first in range(5, 18)), [0, 0, 1, 23, 24], range(36)]:
        frames = read(data, indices)
        if "pix_fmt" in options:  # its colours are interpolated in another way
            assert list(map(number_of, frames)) == list(map(number_of, expected[indices]))
        else:
            assert np.array_equal(frames, expected[indices])


def test_only_what_the_sampled_frames_need_is_decoded(monkeypatch):
    reader = VideoReader(write_video(FRAMES, **{"x264-params": "keyint=8:bframes=0:scenecut=0"}))
    decoded = []
    monkeypatch.setattr(video, "_checked", lambda frame: decoded.append(frame.time) or frame)
    list(reader.frames([2, 25], 48, 32))
    assert decoded == [0, 0.1, 0.2, 2.4, 2.5]


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_a_variable_rate_gives_the_frame_that_is_on_the_screen(container, codec):
    data = write_video(FRAMES[:5], container, codec, milliseconds=[0, 100, 200, 5000, 9000])
    clip = VideoReader(data).probe()
    assert clip.duration > 9
    indices = [*(int(seconds * clip.fps) for seconds in (0, 0.15, 4.9, 5.1)), clip.num_frames - 1]
    assert list(map(number_of, read(data, indices))) == [0, 1, 2, 3, 4]


def test_a_trimmed_clip_starts_at_its_cut():
    data = write_video(FRAMES[:12], milliseconds=list(range(-300, 900, 100)))
    assert number_of(read(data, [0])[0]) == 3
    assert VideoReader(data).probe().duration == pytest.approx(0.9, abs=0.11)


def test_a_gif_is_composed_from_its_changes_with_their_delays():
    first, *later = map(Image.fromarray, FRAMES[:4])
    data = save(first, "GIF", *later, duration=[100, 100, 2000, 300])
    clip = VideoReader(data).probe()
    assert (clip.duration, is_video(data)) == (2.5, False)
    indices = [int(seconds * clip.fps) for seconds in (0.15, 2.1, 2.4)]
    assert np.array_equal(read(data, indices), FRAMES[1:4].transpose(0, 3, 1, 2))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_rotated_clip_is_upright(degrees, is_mirrored):
    data = write_video(FRAMES[:1], prepare=lambda s: s.set_display_rotation(degrees, is_mirrored))
    upright = np.rot90(decode_all(data)[0][0], degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert np.array_equal(read(data, [0])[0], upright.transpose(2, 0, 1))


def test_pixels_become_square_before_the_clip_is_turned():
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90)

    assert read(write_video(FRAMES[:1], prepare=prepare), [0])[0].shape == (3, 64, 32)


@pytest.mark.parametrize(("transfer", "white"), [(18, 0.75), (16, 0.58)], ids=["hlg", "pq"])
def test_the_white_of_an_hdr_clip_is_nearly_white(transfer, white):
    def prepare(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, 9

    # With fewer frames than it reorders, x265 gives its packets times that vary from run to run.
    frames = np.full((4, 32, 48, 3), round(255 * white), np.uint8)
    data = write_video(frames, "mov", "libx265", pix_fmt="yuv420p10le", prepare=prepare)
    assert 230 < read(data, [0])[0].mean() < 250


def test_groups_of_frames_reach_the_encoder_unchanged():
    reader = FrameListReader(msgpack.encode([save(patchwork(n), "PNG") for n in range(4)]))
    pair, rest = reader.read([0, 2, 3], 48, 32, group_size=2)
    frames = np.concatenate([unpack_frames(pair, 2), unpack_frames(rest, 1)])
    assert np.array_equal(frames.transpose(0, 2, 3, 1), [patchwork(n) for n in (0, 2, 3)])


@pytest.mark.parametrize(("count", "size"), [(4, (1280, 720)), (64, (965, 543)), (768, (279, 157))])
def test_the_frames_of_a_4k_clip_take_at_most_100_megabytes(count, size):
    scaled = Clip(3840, 2160, 10_000, 60).scaled_for(count)
    assert (scaled.width, scaled.height) == size
    assert 3 * count * scaled.width * scaled.height < 101e6


def test_a_list_of_other_files_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(write_video(FRAMES))
    monkeypatch.chdir(tmp_path)
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    with pytest.raises(ImageError, match="not a video in a known format"):
        VideoReader(playlist)
    # Even a demuxer that opens files finds its protocols off.
    monkeypatch.setattr(video, "_find_demuxer", lambda data: "concat")
    with pytest.raises(av.FFmpegError):
        VideoReader(playlist)
    monkeypatch.setitem(video._OPTIONS, "protocol_whitelist", "file")
    assert VideoReader(playlist).probe().width == 48


def test_white_writing_on_a_transparent_ground_stays_visible():
    writing = np.zeros((32, 48, 4), np.uint8)
    writing[4::8, 4::8] = 255
    data = save(Image.fromarray(writing), "GIF", duration=100)
    assert np.array_equal(read(data, [0])[0][0], writing[..., 0])


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("webm", "libvpx", {"pix_fmt": "yuva420p", "auto-alt-ref": "0"}),
        ("webm", "libvpx-vp9", {"pix_fmt": "yuva420p"}),
        ("mov", "prores_ks", {"pix_fmt": "yuva444p10le"}),
    ],
)
def test_a_black_drawing_on_a_transparent_ground_stays_visible(container, codec, options):
    drawing = np.zeros((8, 32, 48, 4), np.uint8)
    drawing[:, :16, :16, 3] = 255
    for frame in read(write_video(drawing, container, codec, g="4", **options), [1, 6]):
        assert frame[:, 4, 4].max() < 10 and frame[:, 28, 44].min() > 245


def test_a_change_of_scene_that_is_no_keyframe_of_the_transparency():
    rng, frames = np.random.default_rng(0), np.zeros((60, 96, 128, 4), np.uint8)
    for at, scene in enumerate(np.split(frames, 2)):
        scene[..., :3] = rng.integers(60 * at, 60 * at + 90, (12, 16, 3)).repeat(8, 0).repeat(8, 1)
    frames[:, :48, :, 3] = 255
    data = write_video(frames, "webm", "libvpx", pix_fmt="yuva420p", **{"auto-alt-ref": "0"})
    assert np.array_equal(read(data, [35])[0], read(data, range(36))[35])


def test_an_absurd_shape_of_pixel_is_ignored():
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(30_000)

    assert VideoReader(write_video(FRAMES[:1], prepare=prepare)).probe().width == 48


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: save(patchwork(), "HEIC"), "it is an image, in HEIC; send it as an image_url"),
        (lambda: write_video(FRAMES[:2], "avi", "mpeg4"), "it is an AVI file"),
        (lambda: write_video(FRAMES[:2], "matroska", "ffv1"), "its codec is ffv1; convert it"),
        (lambda: write_video(FRAMES, muxing={"movflags": "frag_keyframe"})[:-200], "cut short"),
        (lambda: write_video(FRAMES[:9], fps=Fraction(1, 1000)), "9,000 s, and the limit is 7,200"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_name(make, message):
    with pytest.raises(ImageError, match=message):
        VideoReader(make())


def gif_of(frames):
    first, *later = map(Image.fromarray, frames)
    return save(first, "GIF", *later, duration=100)


@pytest.mark.parametrize(
    "make",
    [
        lambda: write_video(FRAMES, has_sound=True),
        lambda: write_video(FRAMES, has_sound=True, muxing={"movflags": "frag_keyframe"}),
        lambda: write_video(FRAMES, "webm", "libvpx"),
        lambda: write_video(FRAMES, "matroska", has_sound=True),
        lambda: gif_of(FRAMES),
    ],
    ids=["mp4", "fragmented mp4", "webm", "matroska", "gif"],
)
def test_a_file_that_lost_its_end_is_not_taken_for_a_shorter_video(make):
    data = make()
    for percent in range(35, 95, 5):
        with pytest.raises(ImageError, match="cut short"):
            VideoReader(data[: len(data) * percent // 100])
    assert VideoReader(data + b"a trailer, as phones append").probe() == VideoReader(data).probe()


def test_a_file_that_states_no_end_is_read_as_far_as_it_goes():
    recording = write_video(FRAMES, "webm", "libvpx", is_streamed=True)
    assert 0 < VideoReader(recording[: len(recording) // 2]).probe().num_frames < 36
    assert VideoReader(gif_of(FRAMES[:4]).removesuffix(b";")).probe().num_frames == 4


def test_damage_is_named_without_ffmpegs_error_numbers():
    data = write_video(FRAMES)
    start, index = data.index(b"mdat") + 4, data.rindex(b"moov") - 4
    with pytest.raises(ImageError, match="its header or index cannot be read"):
        VideoReader(data[:index])
    with pytest.raises(ImageError, match="a frame cannot be decoded: the file is damaged"):
        read(data[: start + 900] + b"\xff" * (index - start - 900) + data[index:], [35])


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_PIXELS", 1535, "48x32 pixels, and the limit is 1,535"),
        ("MAX_STORED_FRAMES", 35, "more than 35 frames"),
        ("MAX_DECODED_PIXELS", 35 * 1536, "decoding 36 frames of 48x32"),
    ],
)
def test_a_limit_is_kept(monkeypatch, limit, value, message):
    data = write_video(FRAMES, bf="0", sc_threshold="0")
    monkeypatch.setattr(clips if limit == "MAX_PIXELS" else video, limit, value)
    with pytest.raises(ImageError, match=message):
        read(data, [35])
