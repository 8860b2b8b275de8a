import asyncio

import pytest

from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.chat.conversation import ImageSource
from eyrie.deploy.media.text_files import inline_text_files
from eyrie.deploy.media.urls import to_data_url
from tests.kit.tiny import WIDE


def read(file):
    body = {"messages": [{"role": "user", "content": [{"type": "file", "file": file}]}]}
    messages = ChatBody.parse(body).to_request().prompt.messages
    return asyncio.run(inline_text_files(messages))[0].parts[0]


@pytest.mark.parametrize(
    "file",
    [
        {"file_data": "data:text/plain;charset=utf-8,%C3%A9"},
        {"file_data": "data:application/octet-stream;base64,w6k", "filename": "config.toml"},
        {"file_data": "77u_w6k=", "filename": "with a BOM.csv"},
    ],
)
def test_a_text_file_is_read_as_text(file):
    assert read(file) == "é\n\n"


@pytest.mark.parametrize(
    "file",
    [
        {"file_data": to_data_url(WIDE), "filename": "a.txt"},
        {"file_data": "data:text/plain,%25PDF-1.7"},
        {"file_data": "data:application/pdf,Not found"},
        {"file_data": "data:,Not found", "filename": "a.PDF"},
        {"file_data": "data:,a%00b%00%00"},
        {"file_data": "data:;base64,A"},
    ],
)
def test_any_other_file_is_left_to_the_loader(file):
    assert isinstance(read(file), ImageSource)
