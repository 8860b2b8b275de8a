"""However audio is sent, the refusal says that Eyrie takes none."""

import io
import wave

import pytest

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.client.bodies import chat_body
from eyrie.models.errors import ImageError
from eyrie.models.media.formats import identify
from tests.kit.routed import CHAT, routed

DATA = "data:audio/wav;base64,UklGRg=="
PARTS = [
    {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}},
    {"type": "audio_url", "audio_url": {"url": DATA}},
    {"type": "audio", "audio": "bird.wav"},
    {"type": "file", "file": {"file_data": DATA}},
    {"type": "file", "mediaType": "audio/mpeg", "data": "SUQz"},
    {"type": "input_file", "file_data": DATA},
]


@pytest.fixture(scope="module")
def http(vision_model):
    with routed(vision_model) as client:
        yield client


@pytest.mark.parametrize(
    "message",
    [
        *({"role": role, "content": [part]} for part in PARTS for role in ("user", "tool")),
        {"role": "user", "content": [{"audio_url": DATA}]},
        {"role": "assistant", "audio": {"id": "audio_1"}},
    ],
)
def test_audio_in_a_message_is_refused_over_http_and_from_python(http, message):
    for route in CHAT, "/tokenize":
        response = http.post(route, json={"messages": [message]})
        assert response.status_code == 400
        assert "Eyrie takes no audio" in response.json()["error"]["message"]
    with pytest.raises(RequestError, match=r"messages\.0.*Eyrie takes no audio"):
        ChatBody.parse(chat_body([message], [], {}))


def test_a_recording_that_is_sent_as_an_image_is_refused_as_audio(http):
    with wave.open(file := io.BytesIO(), "wb") as recording:
        recording.setparams((1, 2, 16000, 0, "NONE", ""))
        recording.writeframes(bytes(320))
    response = http.post(CHAT, json=chat_body("What is this?", [file.getvalue()], {}))
    assert response.status_code == 400
    assert "it is audio, which Eyrie does not take" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "start",
    [b"ID3\4", b"\xff\xfb\x90", b"\xff\xf1", b"fLaC", b"OggS", b"FORM1234AIFF", b"1234ftypM4A "],
)
def test_other_audio_files_are_known_by_their_first_bytes(start):
    with pytest.raises(ImageError, match="it is audio"):
        identify(start + bytes(32))
