"""PDFs in all three APIs, without Ray."""

import base64
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from eyrie.deploy.chat.conversation import ImageSource
from eyrie.deploy.client.bodies import chat_body
from eyrie.deploy.media import pdfs
from eyrie.deploy.media.decoders import Decoder, DecoderPool
from eyrie.deploy.media.urls import to_data_url
from eyrie.models.media.pdf import PdfReader
from tests.kit.pdfs import Page, endless_pdf, locked_pdf, pdf_of, text_page
from tests.kit.rig import make_plan
from tests.kit.routed import CHAT, routed
from tests.kit.sites import response, serving
from tests.kit.tiny import WIDE

REPORT = pdf_of(text_page("One"), text_page("Two")._replace(entries="/Rotate 90"))
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": True}


@pytest.fixture(scope="module")
def http(vision_model):
    with routed(vision_model, image_links="all") as client:
        yield client


@pytest.fixture
def opened(monkeypatch):
    """The files that were given to a child process."""
    files, load = [], Decoder.load
    monkeypatch.setattr(Decoder, "load", lambda self, data: files.append(data) or load(self, data))
    return files


def ask(http, *files, images=(), question="?", **options):
    return http.post(CHAT, json=chat_body(question, images, GREEDY | options, files))


def likelihoods(reply):
    assert reply.status_code == 200, reply.text
    return [token["logprob"] for token in reply.json()["choices"][0]["logprobs"]["content"]]


def test_a_pdf_is_answered_as_the_images_of_its_pages_however_it_is_sent(http, vision_model):
    side = make_plan(vision_model)[0].vision_model().page_side(1.5)
    pages = [PdfReader(REPORT).render(index, side) for index in (0, 1)]
    expected = pytest.approx(likelihoods(ask(http, images=pages)), abs=1e-4)
    assert likelihoods(ask(http, images=pages[::-1])) != expected
    with http.portal.wrap_async_context_manager(serving({"/": response(REPORT)})) as site:
        replies = ask(http, REPORT), ask(http, site.url()), ask(http, images=[REPORT])
    assert [*map(likelihoods, [*replies, ask(http, *pages)])] == [expected] * 4


def test_the_other_apis_give_the_same_prompt(http):
    expected = ask(http, REPORT).json()["usage"]["prompt_tokens"]
    file = {"type": "input_file", "filename": "a.pdf", "file_data": to_data_url(REPORT)}
    asked = [{"role": "user", "content": [file, {"type": "input_text", "text": "?"}]}]
    reply = http.post("/v1/responses", json={"input": asked, "max_output_tokens": 1})
    assert reply.json()["usage"]["input_tokens"] == expected

    def count(*blocks):
        body = {"messages": [{"role": "user", "content": [*blocks, {"type": "text", "text": "?"}]}]}
        return http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    source = {"type": "base64", "media_type": "application/pdf"}
    document = {"type": "document", "source": source | {"data": base64.b64encode(REPORT).decode()}}
    assert count(document) == expected
    assert count({"type": "tool_result", "tool_use_id": "1", "content": [document]}) >= expected


def test_further_questions_render_and_encode_nothing(http, opened):
    def count_encoded():
        return http.get("/cluster").json()["replicas"][0]["encoder_cache_misses"]

    file, before = pdf_of(text_page("Three"), text_page("Four")), count_encoded()
    with ThreadPoolExecutor(3) as threads:
        assert all(map(likelihoods, threads.map(lambda q: ask(http, file, question=q), "ABC")))
    assert likelihoods(ask(http, file, question="D"))
    assert (opened, count_encoded() - before) == ([file], 2)
    assert likelihoods(ask(http, file, cache_salt="another user"))
    assert opened == [file, file]


@pytest.mark.parametrize(
    ("file", "code", "cause"),
    [
        (
            pdf_of(*[Page()] * 64),
            "too_many_images",
            "64 pages, each an image, but the request has room for 63",
        ),
        (locked_pdf(), "image_parse_error", "needs a password"),
        (REPORT.replace(b"5 0 R]", b"9 0 R]"), "image_parse_error", "at page 2, it is a damaged"),
        (pdf_of(), "image_parse_error", "no pages"),
        (b"PK\x03\x04\x14\0\0\0", "image_parse_error", "an Office document"),
        ("café".encode("cp1252"), "image_parse_error", "a text file must be in UTF-8"),
        ("data:application/pdf;base64,?", "invalid_image_url", "not hold valid base64"),
    ],
    ids=["long", "password", "lost page", "empty", "Word", "not UTF-8", "not base64"],
)
def test_a_refusal_says_which_file_and_why(http, file, code, cause):
    reply = ask(http, file, images=[WIDE], stream=True)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (400, code, "messages.0.content.1")
    assert error["message"].startswith("file 2 cannot be used") and cause in error["message"]


def test_pages_that_were_kept_count_towards_the_limit_too(http):
    assert likelihoods(ask(http, REPORT))
    assert ask(http, *[REPORT] * 33).json()["error"]["code"] == "too_many_images"


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ({"call_cpu_seconds": 0.3}, "0.3 s of processor time"),
        ({"memory_bytes": 64 << 20}, "64 MiB"),
    ],
    ids=["time", "memory"],
)
def test_a_bomb_fails_its_own_request_alone(http, monkeypatch, limit, cause):
    expected = likelihoods(ask(http, REPORT))
    monkeypatch.setattr(pdfs, "LIMITS", replace(pdfs.LIMITS, **limit))
    with ThreadPoolExecutor(1) as thread:
        bomb = thread.submit(ask, http, endless_pdf())
        assert likelihoods(ask(http, REPORT)) == pytest.approx(expected, abs=1e-4)
    message = bomb.result().json()["error"]["message"]
    assert "at page 2" in message and cause in message


def test_pages_are_counted_in_memory_and_the_oldest_make_room(http, opened):
    renderer = pdfs.PdfRenderer(DecoderPool(), lambda _: 64, cache_bytes=1500)
    first, second = (pdf_of(Page(f"{grey} g 0 0 300 200 re f")) for grey in (0, 1))
    for file in first, first, second, first:
        pdf, reserved = pdfs.PdfFile(ImageSource("", ""), 1, file, file_hash=file), []
        (page,) = http.portal.call(renderer.pages_of, pdf, 1, "", reserved.append)
        assert reserved == [len(page.data)]
    assert opened == [first, second, first]


@pytest.mark.parametrize(
    ("family", "settings", "side"),
    [
        ("idefics3", {}, 32),
        ("idefics3", {"size": {"longest_edge": 64}}, 64),
        ("mistral3", {"size": {"height": 48, "width": 56}}, 56),
        ("gemma4", {"max_soft_tokens": 280}, 134),  # 280 squares of 4 by 4 pixels
        ("qwen2_5_vl", {"max_pixels": 200 * 50}, 200),
        ("qwen2_5_vl", {"max_pixels": 10**7}, 2950),
        ("qwen2_5_vl", {"min_pixels": 4000 * 1000, "max_pixels": 10**7}, 4000),
    ],
)
def test_a_page_has_the_size_that_the_processor_keeps(model_of, family, settings, side):
    model = make_plan(model_of(family), image_settings=settings)[0].vision_model()
    assert model.page_side(aspect_ratio=4) == side
