import base64
from urllib.parse import quote, quote_from_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyrie.cluster.errors import RequestError
from eyrie.deploy.media import urls
from eyrie.deploy.media.urls import from_data_url, to_data_url

DATA = bytes(range(256))
TEXT = base64.b64encode(DATA).decode()
HEAD = "data:image/png;base64,"
SPELLINGS = {
    "plain": HEAD + TEXT,
    "parameters": f"data:image/png;charset=utf-8;name=a.png;base64,{TEXT}",
    "a parameter last": f"data:image/png; base64; charset=utf-8,{TEXT}",
    "upper case": HEAD.upper() + TEXT,
    "no media type": f"data:;base64,{TEXT}",
    "no padding": HEAD + TEXT.rstrip("="),
    "line breaks": HEAD + base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
    "spaces around": f"\n {HEAD} {TEXT}\n",
    "URL-safe": HEAD + base64.urlsafe_b64encode(DATA).decode(),
    "escaped base64": HEAD + quote(TEXT, safe=""),
    "escaped bytes": "data:image/png," + quote_from_bytes(DATA),
    "the client's": to_data_url(DATA),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_bytes_wherever_its_pieces_end(spelling, monkeypatch):
    assert {"+", "/", "="} <= set(TEXT)
    for length in 3, 4, 5, 7, 1 << 16:
        monkeypatch.setattr(urls, "_CHUNK_LENGTH", length)
        assert from_data_url(SPELLINGS[spelling]) == DATA


@pytest.mark.parametrize("body", ["A", TEXT[:41], "ab*d", "b'abcd'", "abcé", "\ud800"], ids=ascii)
def test_what_is_not_base64_is_refused(body):
    with pytest.raises(RequestError, match="does not hold valid base64, or is cut short"):
        from_data_url(HEAD + body)


@pytest.mark.parametrize("url", ["", "data:", HEAD[:-1] + "abcd", "abcd", "blob:abcd"])
def test_what_is_not_a_data_url_is_shown_one(url):
    with pytest.raises(RequestError, match="a data URL such as data:image/jpeg;base64,"):
        from_data_url(url)


@given(st.sampled_from(["", "data:", "data:,", HEAD]), st.text() | st.text("Aa0+/-_=%\n,;"))
def test_any_text_gives_bytes_or_a_400(head, rest):
    try:
        assert isinstance(from_data_url(head + rest), bytes)
    except RequestError as error:
        assert error.status == 400
