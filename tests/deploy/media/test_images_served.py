"""Images over HTTP, in every vision family, without Ray."""

import asyncio
import base64
import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from eyrie.cluster.settings import Settings
from eyrie.deploy.client.image_files import file_of
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.deploy.media import layouts
from eyrie.deploy.media.urls import to_data_url
from eyrie.models.media.decode import blank_image, decode_image
from tests.kit.families import VISION
from tests.kit.images import STORED_AS, oriented, patchwork, save
from tests.kit.oracle import Oracle, assert_same
from tests.kit.rig import Rig, chat, make_plan, output
from tests.kit.routed import CHAT, routed
from tests.kit.sites import response, serving
from tests.kit.tiny import WIDE, image

CLEAN = patchwork()

# For each family: a server's settings, under which an image is costly, and low detail's.
_PIXTRAL = {"size": {"longest_edge": 160}}, {"size": {"longest_edge": 128}}
_QWEN = {"max_pixels": 160**2}, {"size": {"shortest_edge": 64, "longest_edge": 128**2}}
DETAIL = {
    "gemma4": ({"max_soft_tokens": 140}, {"max_soft_tokens": 70}),
    "idefics3": ({}, {"do_image_splitting": False}),
    "inkling_mm_model": ({}, {"longest_edge": 120}),
    "llama4": ({}, {"max_patches": 1}),
    "llava": _PIXTRAL,
    "mistral3": _PIXTRAL,
    "mistral3_latent": _PIXTRAL,
    "qwen2_5_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "smolvlm": ({}, {"do_image_splitting": False}),
}


@pytest.fixture(scope="module")
def http(vision_model):
    with routed(vision_model) as client:
        yield client


def about(*images, detail="auto", **options):
    """An image is a file or a URL."""
    urls = [given if isinstance(given, str) else to_data_url(given) for given in images]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": detail}} for url in urls]
    return chat(messages=[{"role": "user", "content": parts}], **{"max_tokens": 4} | options)


def answer(http, *images):
    """With the likelihood of each token, which even a small change in the pixels moves."""
    reply = http.post(CHAT, json=about(*images, logprobs=True))
    assert reply.status_code == 200, reply.text
    tokens = reply.json()["choices"][0]["logprobs"]["content"]
    return [token["logprob"] for token in tokens]


def like(expected):
    return pytest.approx(expected, abs=1e-4)


def refusal(http, *images):
    reply = http.post(CHAT, json=about(*images, stream=True))
    assert (reply.status_code, reply.headers["content-type"]) == (400, "application/json")
    return reply.json()["error"]


def test_every_orientation_gets_the_upright_answer(http):
    upright = answer(http, save(CLEAN, "PNG"))
    assert answer(http, save(CLEAN.rotate(180), "PNG")) != like(upright)
    for orientation in STORED_AS:
        file = oriented(CLEAN, orientation)
        assert answer(http, file) == like(upright)
        assert answer(http, file_of(Image.open(io.BytesIO(file)))) == like(upright)


@pytest.mark.parametrize("kind", ["JPEG", "WebP", "AVIF", "HEIC", "GIF", "BMP", "TIFF"])
def test_the_bytes_decide_the_format_and_not_the_label(http, kind):
    file = save(CLEAN, kind)
    twin = save(Image.fromarray(decode_image(file).transpose(1, 2, 0)), "PNG")
    url = "DATA:image/png;charset=utf-8;BASE64," + base64.urlsafe_b64encode(file).decode()
    assert answer(http, url.rstrip("=")) == like(answer(http, twin))


@pytest.mark.parametrize(
    ("bad", "code", "cause"),
    [
        (to_data_url(WIDE).replace(",", ""), "invalid_image_url", "a data URL such as"),
        ("data:image/png;base64,A", "invalid_image_url", "cut short"),
        (to_data_url(WIDE)[:-400], "image_parse_error", "a damaged PNG file"),
        ("data:image/png;base64,", "image_parse_error", "it is empty"),
        ("data:image/svg+xml,<svg/>", "image_parse_error", "an SVG drawing"),
    ],
    ids=["no comma", "bad base64", "truncated", "empty", "SVG"],
)
def test_a_refusal_says_which_image_and_why(http, bad, code, cause):
    error = refusal(http, WIDE, bad)
    assert (error["code"], error["param"]) == (code, "messages.0.content.1")
    assert error["message"].startswith("image 2 cannot be used") and cause in error["message"]


def test_a_refusal_points_at_the_part_as_it_was_sent(http):
    good, bad = about(WIDE, b"text")["messages"][0]["content"]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [good, good]}
    messages = [{"role": "user", "content": parts} for parts in ([good], [result, "And", bad])]
    assert http.post(CHAT, json=chat(messages=messages)).json()["error"]["param"] == (
        "messages.1.content.2"
    )


@pytest.mark.parametrize("kind", ["TIFF", "HEIC"])
def test_the_pages_of_a_file_are_answered_as_so_many_images(http, kind):
    first, second = save(CLEAN, kind), save(patchwork(seed=1), kind)
    both = answer(http, save(CLEAN, kind, patchwork(seed=1)), WIDE)
    assert both == like(answer(http, first, second, WIDE))
    assert both != like(answer(http, first, first, WIDE))


def test_pages_count_towards_the_image_limit(http):
    error = refusal(http, WIDE, save(CLEAN, "TIFF", *[CLEAN] * 63))
    assert error["code"] == "too_many_images"
    assert "65 images, counting each page" in error["message"]


def test_the_servers_own_files_are_not_read(http, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(WIDE)
    for url in str(path), path.as_uri(), path.as_uri().replace("file", "FILE", 1), path.name:
        assert "the server's own files are not read" in refusal(http, url)["message"]


@pytest.mark.parametrize(("policy", "cause"), [("off", "is off"), ("public", "is not public")])
def test_the_flag_decides_whether_a_link_is_fetched(vision_model, policy, cause):
    with (
        routed(vision_model, image_links=policy) as http,
        http.portal.wrap_async_context_manager(serving({"/": response(WIDE)})) as site,
    ):
        assert cause in refusal(http, site.url())["message"]
        assert site.num_connections == 0


def test_a_link_is_answered_as_its_file_is_at_the_time(vision_model):
    pages = {"/page": response(b"<html>", Content_Type="image/png")}
    with (
        routed(vision_model, image_links="all") as http,
        http.portal.wrap_async_context_manager(serving(pages)) as site,
    ):
        for file in image(4), image(5):
            pages["/"] = response(file, Content_Type="text/plain")
            assert answer(http, WIDE, site.url()) == like(answer(http, WIDE, file))
        error = refusal(http, WIDE, site.url(), site.url("/gone"))
        assert error["code"] == "invalid_image_url"
        assert error["message"].startswith("image 3") and "status 404" in error["message"]
        assert "it is an HTML page" in refusal(http, site.url("/page"))["message"]


def test_linked_files_count_towards_the_memory_of_requests(vision_model):
    with (
        routed(vision_model, image_links="all", request_memory_bytes=50_000) as http,
        http.portal.wrap_async_context_manager(serving({"/": response(bytes(60_000))})) as site,
    ):
        reply = http.post(CHAT, json=about(site.url()))
        assert (reply.status_code, "--request-memory-bytes" in reply.text) == (413, True)


def test_streams_go_on_while_an_image_is_being_decoded(http, monkeypatch):
    has_begun, may_finish = threading.Event(), threading.Event()

    def slowly(data, page):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        has_begun.set()
        assert may_finish.wait(60)
        return decode_image(data)

    known = answer(http, WIDE)
    monkeypatch.setattr(layouts, "decode_image", slowly)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(answer, http, image(6))
        try:
            assert has_begun.wait(60)
            assert http.post(CHAT, json=chat("Hi", stream=True)).text.endswith("[DONE]\n\n")
            assert answer(http, WIDE) == like(known)
            assert not slow.done()
        finally:
            may_finish.set()
        assert slow.result()


@pytest.mark.parametrize("family", VISION)
def test_odd_shapes_are_answered_or_refused_beside_a_healthy_request(model_of, family):
    sizes = [(1, 1), (3, 3), (26, 28), (200, 1), (1, 200), (201, 1), (1093, 5)]
    with routed(model_of(family)) as http, ThreadPoolExecutor(len(sizes)) as threads:
        alone = answer(http, WIDE)

        def ask(size):
            file, options = image(0, size), {"stream": True, "max_tokens": 1}
            bodies = (about(file, detail=detail, **options) for detail in ("high", "low"))
            return [http.post(CHAT, json=body) for body in bodies]

        replies = threads.map(ask, sizes)
        assert answer(http, WIDE) == like(alone)
        for (width, height), pair in zip(sizes, replies, strict=True):
            for reply in pair:
                if family.startswith("qwen") and width > 200 * height:
                    assert reply.status_code == 400
                    assert f"cannot take {width}x{height} pixels" in reply.text
                else:
                    assert reply.text.endswith("[DONE]\n\n"), (width, height, reply.text)
        assert answer(http, WIDE) == like(alone)


@pytest.mark.parametrize("family", VISION)
def test_low_detail_is_cheaper_cached_apart_and_as_transformers_has_it(model_of, family):
    model, (usual, low), file = model_of(family), DETAIL[family], image(7, (176, 128))
    rig = Rig(model, image_settings=usual, num_pages=512)
    rig.input_processor = InputProcessor(Settings(model=str(model)), rig.plan)
    requests = {}
    for detail in "high", "low", "auto", "low":
        rig.logits.clear()
        requests[detail] = rig.add(messages=about(file, detail=detail)["messages"], max_tokens=4)
        rig.run()
    assert rig.stats.encoder_cache_misses == 2
    assert requests["low"].num_prompt_tokens < requests["high"].num_prompt_tokens
    assert output(requests["auto"]) == output(requests["high"])

    oracle, request = Oracle(model, **low), requests["low"]
    assert request.token_ids[:-4] == oracle.inputs(file).input_ids[0].tolist()
    assert_same(rig.logits[-1], oracle.forward((file,), output(request)[:-1])[0][-1:])


def count_embeddings(model, size, is_low_detail):
    settings = (
        model.low_detail_settings(model.default_settings)
        if is_low_detail
        else model.default_settings
    )
    return len(model.get_layout(model.preprocess(blank_image(*size), settings)).embedding_offsets)


@pytest.mark.parametrize("family", VISION)
def test_low_detail_is_one_tile_or_a_small_grid_and_never_costs_more(model_of, family):
    most = 4 if family in ("idefics3", "smolvlm", "llama4") else 16 * 16
    for settings in {}, DETAIL[family][0]:
        model = make_plan(model_of(family), image_settings=settings)[0].vision_model()
        for size in (1, 1), (30, 20), (600, 600), (900, 50):
            assert count_embeddings(model, size, True) <= min(
                most, count_embeddings(model, size, False)
            )


def test_low_detail_overrides_the_older_names_in_a_qwen_checkpoint(model_of, tmp_path):
    folder = shutil.copytree(model_of("qwen2_5_vl"), tmp_path / "qwen")
    config = json.loads((path := folder / "processor_config.json").read_text())
    del config["image_processor"]["size"]
    config["image_processor"] |= {"min_pixels": 200**2, "max_pixels": 256**2}
    path.write_text(json.dumps(config))
    model = make_plan(folder)[0].vision_model()
    assert [count_embeddings(model, (600, 600), is_low) for is_low in (False, True)] == [
        32**2,
        16**2,
    ]
