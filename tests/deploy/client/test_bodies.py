"""What `eyrie.Client` sends through a handle."""

import pickle
from enum import StrEnum
from types import MappingProxyType

import numpy as np
import pytest
from openai.types.chat import ChatCompletionMessage

from eyrie import EyrieError
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.client.bodies import chat_body
from eyrie.deploy.media.urls import to_data_url
from tests.kit import sdk


class Role(StrEnum):
    USER = "user"


def test_none_of_the_callers_classes_is_sent():
    answer = ChatCompletionMessage(role="assistant", content="Hi")
    messages = [answer, MappingProxyType({"role": Role.USER, "content": "?"})]
    options = {"tools": (sdk.SIGHTING,), "seed": np.int64(3), "stop_token_ids": range(2)}
    body = chat_body(messages, [], options | {"logit_bias": {np.int64(7): np.float32(1)}})
    assert not any(name in pickle.dumps(body) for name in (b"tests.", b"openai", b"numpy"))
    parsed = ChatBody.parse(body)
    assert [message.role for message in parsed.messages] == ["assistant", "user"]
    assert (parsed.seed, parsed.stop_token_ids, parsed.logit_bias) == (3, [0, 1], {7: 1})
    assert parsed.tools[0].function.parameters == sdk.SIGHTING["function"]["parameters"]


@pytest.mark.parametrize("value", [object(), sdk.Sighting], ids=["object", "class"])
def test_what_is_not_data_is_refused_by_name(value):
    with pytest.raises(EyrieError, match=r"object|Sighting") as refusal:
        chat_body("?", [], {"response_format": value})
    assert refusal.value.status == 400


def test_images_lead_the_last_message_and_leave_the_callers_list_alone():
    messages, urls = [{"role": "user", "content": "?"}], ["https://a.example/b", "data:,c"]
    *images, text = chat_body(messages, urls, {})["messages"][0]["content"]
    assert ([part["image_url"]["url"] for part in images], text["text"]) == (urls, "?")
    assert messages == [{"role": "user", "content": "?"}]


def test_files_and_videos_follow_the_images_and_must_be_lists(tmp_path):
    link = "https://a.example/b"
    (path := tmp_path / "a.pdf").write_bytes(b"ABC")
    image, file, clip, _ = chat_body("?", [link], {}, [path], [link])["messages"][0]["content"]
    assert (image["image_url"], clip["video_url"]) == ({"url": link}, {"url": link})
    assert file["file"] == {"file_data": to_data_url(b"ABC"), "filename": "a.pdf"}
    with pytest.raises(TypeError, match="videos must be a list"):
        chat_body("?", [], {}, videos=link)
