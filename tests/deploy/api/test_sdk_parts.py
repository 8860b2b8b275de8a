"""Messages in the shapes that SDKs and frameworks send back."""

import json
from functools import cache

import pytest

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.api.protocol.image_parts import ImagePart
from eyrie.deploy.api.protocol.messages import MAX_PARTS
from eyrie.deploy.chat.conversation import ImageSource
from tests.kit.templates import IMAGE, THOROUGH, Prompter, assistant, call, message, user

Q, A = user("Q"), {"type": "text", "text": "A"}
CALL = call("c1", '{"n": 1}')
LINK, DATA = "https://a.example/b.png", "data:image/png;base64,QUJD"


@cache
def prompter(takes_images=True):
    return Prompter(THOROUGH, takes_images=takes_images)


def parse(*messages):
    return ChatBody.parse(json.dumps({"messages": messages}).encode())


def said(*content, role="assistant", **fields):
    return {"role": role, "content": list(content), **fields}


REASONING = {
    "anthropic": said({"type": "thinking", "thinking": "Hm", "signature": "x"}, A),
    "redacted": said({"type": "redacted_thinking", "data": "x"}, A, reasoning="Hm"),
    "mistral": said({"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, A),
    "langchain": said({"type": "reasoning", "reasoning": "Hm"}, "A"),
    "bedrock": said({"type": "reasoning_content", "reasoning_content": {"text": "Hm"}}, A),
    "vercel": said({"type": "step-start"}, {"type": "reasoning", "text": "Hm"}, A),
    "responses": said(
        {"type": "reasoning", "content": [], "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "output_text", "text": "A", "annotations": []},
    ),
    "litellm": said(A, thinking_blocks=[{"type": "thinking", "thinking": "Hm"}]),
    "openrouter": said(A, reasoning_details=[{"type": "reasoning.text", "text": "Hm"}]),
    "ollama": {"role": "assistant", "content": "A", "thinking": "Hm"},
    "twice": said({"type": "thinking", "thinking": "Hm"}, A, reasoning_content="Hm"),
}


@pytest.mark.parametrize("takes_images", [False, True])
@pytest.mark.parametrize("shape", REASONING)
def test_reasoning_is_read_as_reasoning_content(shape, takes_images):
    assert "[assistant|HmA]" in prompter(takes_images).text(Q, REASONING[shape])


TOOL_USE = {"type": "tool_use", "id": "c1", "name": "look", "input": {"n": 1}}
FLAT_CALL = {"type": "tool_call", "id": "c1", "name": "look", "args": {"n": 1}}
CALLS = {
    "anthropic": said(A, TOOL_USE),
    "langchain": said(A, FLAT_CALL, tool_calls=[FLAT_CALL]),
    "twice": said(A, TOOL_USE, tool_calls=[CALL]),
    "vercel": said(
        A, {"type": "tool-call", "toolCallId": "c1", "toolName": "look", "input": {"n": 1}}
    ),
    "responses": said(A, {"type": "function_call", "id": "x", "call_id": "c1", **CALL["function"]}),
}


@pytest.mark.parametrize("shape", CALLS)
def test_a_call_is_read_as_one_of_tool_calls(shape):
    expected = prompter().text(Q, assistant("A", tool_calls=[CALL]))
    assert prompter().text(Q, CALLS[shape]) == expected


def test_openai_s_older_function_messages_are_a_call_and_its_result():
    old = assistant(function_call=CALL["function"]), message("function", "R", name="look")
    new = assistant(tool_calls=[CALL | {"id": ""}]), message("tool", "R", name="look")
    assert prompter().text(Q, *old) == prompter().text(Q, *new)


def anthropic_result(content):
    return {"type": "tool_result", "tool_use_id": "c1", "content": content}


def vercel_result(kind, value):
    return {"type": "tool-result", "toolCallId": "c1", "output": {"type": kind, "value": value}}


@pytest.mark.parametrize(
    ("sent", "parts"),
    [
        (said(anthropic_result("R"), role="user"), ["R"]),
        (said(anthropic_result([A, A]), role="user"), ["A\nA"]),
        (said(anthropic_result([A, IMAGE]), role="user"), ["A", IMAGE]),
        (said(vercel_result("text", "R"), role="tool"), ["R"]),
        (said(vercel_result("json", {"type": "é"}), role="tool"), ['{"type": "é"}']),
        ({"role": "tool", "tool_call_id": "c1", "content": {"rain": 2}}, ['{"rain": 2}']),
    ],
)
def test_a_result_is_read_as_a_tool_message(sent, parts):
    asked = Q, assistant(tool_calls=[CALL])
    expected = prompter().text(*asked, message("tool", *parts, tool_call_id="c1"))
    assert prompter().text(*asked, sent) == expected


@pytest.mark.parametrize(
    "result",
    [
        {"type": "Feature", "id": 1},
        [{"type": "file", "name": "a.txt"}],
        [{"type": "video", "url": LINK}],
        [{"type": "resource", "resource": {"uri": "notes:1", "text": "A"}}],
    ],
)
def test_a_tools_own_json_is_text_even_if_it_has_a_type(result):
    sent = {"role": "tool", "tool_call_id": "c1", "content": result}
    assert parse(sent).messages == parse(sent | {"content": json.dumps(result)}).messages


def test_a_question_may_follow_a_result_in_one_message():
    text = prompter().text(Q, said(TOOL_USE), said(anthropic_result([IMAGE]), "U", role="user"))
    assert "[tool|c1<image>]<end_of_utterance>[user|U]" in text


@pytest.mark.parametrize(
    ("part", "url"),
    [
        ({"type": "image", "source": {"type": "url", "url": LINK}}, LINK),
        ({"type": "image", "source": {"type": "base64", "data": "QUJD"}}, "data:;base64,QUJD"),
        ({"type": "image", "base64": "QUJD", "mime_type": "image/png"}, "data:;base64,QUJD"),
        ({"type": "image", "url": LINK}, LINK),
        ({"type": "image", "image": DATA}, DATA),
        ({"type": "input_image", "image_url": DATA}, DATA),
        ({"type": "file", "mediaType": "image/png", "url": LINK}, LINK),
        ({"type": "file", "file": {"file_data": DATA}}, DATA),
        ({"image_url": LINK}, LINK),
    ],
)
def test_an_image_is_read_as_an_image_url(part, url):
    (image,) = parse(said(part, role="user")).messages[0].content
    assert image.image_url.url == url


def parts_of(*content):
    return parse(said(*content, role="user")).to_request().prompt.messages[0].parts


PDF, BARE = "data:application/pdf;base64,QUJD", "data:;base64,QUJD"
PDF_SOURCE = {"type": "base64", "media_type": "application/pdf", "data": "QUJD"}
PDF_BLOCK = {"type": "document", "source": PDF_SOURCE}
FILES = {
    "openai": ({"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}}, "file", PDF),
    "bare": ({"type": "file", "file": {"file_data": "QUJD"}}, "file", BARE),
    "responses": ({"type": "input_file", "file_data": PDF, "file_id": None}, "file", PDF),
    "responses' link": ({"type": "input_file", "file_url": LINK}, "file", LINK),
    "anthropic": (PDF_BLOCK, "file", BARE),
    "anthropic's link": (PDF_BLOCK | {"source": {"type": "url", "url": LINK}}, "file", LINK),
    "litellm": ({"type": "file", "file": {"file_id": LINK}}, "file", LINK),
    "openrouter": ({"type": "file", "file": {"file_data": LINK}}, "file", LINK),
    "mistral": ({"type": "document_url", "document_url": LINK}, "file", LINK),
    "langchain": ({"type": "file", "base64": "QUJD", "mime_type": "application/pdf"}, "file", BARE),
    "vercel": ({"type": "file", "mediaType": "video/mp4", "data": "QUJD"}, "video", BARE),
    "vllm": ({"type": "video_url", "video_url": {"url": LINK}}, "video", LINK),
    "untyped": ({"video_url": LINK}, "video", LINK),
    "qwen": ({"type": "video", "video": LINK}, "video", LINK),
}


@pytest.mark.parametrize("shape", FILES)
def test_a_file_or_a_clip_is_read_with_its_detail(shape):
    part, kind, url = FILES[shape]
    (source,) = parts_of(part | {"detail": "low"})
    assert (source.url, source.kind, source.is_low_detail) == (url, kind, True)


def test_a_document_is_read_as_its_title_its_context_and_its_parts():
    text = {
        "type": "document",
        "title": "T",
        "context": "C",
        "source": {"type": "text", "data": "D"},
    }
    mixed = {"type": "document", "source": {"type": "content", "content": [A, {"image_url": LINK}]}}
    assert parts_of(text, mixed, PDF_BLOCK | {"title": "P"}) == [
        *("T\n\n", "C\n\n", "D\n\n", "A\n\n"),
        ImageSource(LINK, "messages.0.content.1"),
        "P\n\n",
        ImageSource(BARE, "messages.0.content.2", kind="file"),
    ]
    in_result = parts_of(anthropic_result([A, PDF_BLOCK]))
    assert in_result == ["A", ImageSource(BARE, "messages.0.content.0", kind="file")]


def test_an_image_keeps_its_index_and_its_detail():
    image = {"type": "input_image", "image_url": LINK, "detail": "low"}
    thinking = {"type": "thinking", "thinking": "Hm"}
    body = parse(
        said(thinking, TOOL_USE, image), said(anthropic_result([A, A]), image, role="user")
    )
    for each, index in zip(body.messages, (2, 1), strict=True):
        assert isinstance(each.content[index], ImagePart)
        assert each.content[index].image_url.detail == "low"


@pytest.mark.parametrize(
    ("part", "sentence"),
    [
        ({"type": "image_embeds"}, "a part of type 'image_embeds' is not supported; send text,"),
        ({"type": "video_url"}, "a part of type 'video_url' needs a url"),
        ({"type": "video", "video": LINK, "fps": 1}, "a video's 'fps' is not supported"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "Eyrie stores no files"),
        ({"type": "input_image", "file_id": "file-1"}, "Eyrie stores no files"),
        ({"type": "file", "source_type": "id", "id": "file-1"}, "Eyrie stores no files"),
        ({"type": "document", "source": {"type": "file", "file_id": "f"}}, "stores no files"),
        ({"type": "input_file", "file_url": LINK, "detail": 1}, "the file's 'detail'"),
        ({"type": "text", "text": 5}, "a part of type 'text' needs a string in 'text'"),
        ({"type": "image_url", "image_url": {}}, "a part of type 'image_url' needs a url"),
        ({"type": "image_url", "image_url": {"url": LINK, "detail": []}}, "the image's 'detail'"),
        ({"type": "thinking"}, "only an assistant's message may have a part of type 'thinking'"),
        ({"type": "tool_result"}, "a part of type 'tool_result' needs a string in 'tool_use_id'"),
        (
            anthropic_result([{"type": "document", "source": {}}]),
            "a part of type 'document' needs a url",
        ),
        ({"words": "A"}, "a part needs a type"),
        (5, "a part must be an object"),
    ],
)
def test_a_part_that_cannot_be_taken_is_named_in_a_sentence(part, sentence):
    with pytest.raises(RequestError, match=sentence) as caught:
        parse(Q, said(A, part, role="user"))
    assert caught.value.param == "messages.1.content.1"


def test_the_parts_within_a_result_count_towards_the_limit():
    parse(said(anthropic_result(["A"] * MAX_PARTS), role="user"))
    with pytest.raises(RequestError, match="more than 10,000 parts"):
        parse(Q, said(anthropic_result(["A"] * MAX_PARTS), role="user"))
    document = {"type": "document", "source": {"type": "content", "content": ["A"] * MAX_PARTS}}
    with pytest.raises(RequestError, match="more than 10,000 parts"):
        parse(Q, said(document, role="user"))
