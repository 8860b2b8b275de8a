from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from eyrie.deploy.engine.detokenizer import Detokenizer
from tests.kit import tiny

BYTES = tiny.tokenizer().backend_tokenizer


def transcribe(token_ids, cuts, stop=(), tokenizer=BYTES, **options):
    detokenizer, pieces, kept = Detokenizer(tokenizer, stop, **options), [], []
    edges = sorted({0, len(token_ids), *(cut for cut in cuts if cut < len(token_ids))})
    for start, end in pairwise(edges):
        text, spellings = detokenizer.extend(token_ids[start:end], is_last=end == len(token_ids))
        pieces.append(text)
        kept += token_ids[start:][: len(spellings)]
        if detokenizer.is_stopped:
            break
    return pieces, kept


@pytest.mark.parametrize("run_length", range(1, 6))
@pytest.mark.parametrize("offset", range(5))
def test_characters_and_stop_strings_survive_any_split(run_length, offset):
    token_ids = BYTES.encode("a🦅鷲 終? 終わり🦅 never").ids
    pieces, kept = transcribe(token_ids, range(offset, 99, run_length), ["終わり🦅"])
    assert "".join(pieces) == "a🦅鷲 終? "
    assert BYTES.decode(kept) == "a🦅鷲 終? 終わり🦅"


@given(st.lists(st.integers(0, tiny.VOCAB_SIZE - 1), max_size=30), st.sets(st.integers(0, 30)))
def test_any_tokens_give_the_text_of_decoding_them_at_once(token_ids, cuts):
    assert "".join(transcribe(token_ids, cuts)[0]) == BYTES.decode(token_ids)


@pytest.mark.parametrize("length", [31, 32, 33, 34, 35, 57, 58, 500])
@pytest.mark.parametrize("filler", [*BYTES.encode("鷲").ids[:2], tiny.EOS, tiny.VOCAB_SIZE - 1])
def test_a_long_run_without_whole_text_is_not_decoded_over_and_over(filler, length, monkeypatch):
    token_ids = [*BYTES.encode("a").ids, *[filler] * length, *BYTES.encode("🦅b").ids]
    decode, sizes = Detokenizer._decode, []
    monkeypatch.setattr(
        Detokenizer, "_decode", lambda self, ids: sizes.append(len(ids)) or decode(self, ids)
    )
    assert "".join(transcribe(token_ids, [])[0]) == BYTES.decode(token_ids)
    assert max(sizes) < 70


@given(
    st.text("abé", min_size=1, max_size=12),
    st.lists(st.text("abé", min_size=1, max_size=3), max_size=3),
    st.sets(st.integers(0, 24)),
)
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stop, cuts):
    expected = text
    for end in range(len(text) + 1):
        if starts := [end - len(s) for s in stop if text[:end].endswith(s)]:
            expected = text[: min(starts)]
            break
    assert "".join(transcribe(BYTES.encode(text).ids, cuts, stop)[0]) == expected


def test_text_is_held_back_only_while_it_might_begin_a_stop_string():
    assert transcribe(BYTES.encode("xabyz").ids, range(5), ["abc"])[0] == ["x", "", "", "aby", "z"]


def test_spaces_survive_a_tokenizer_that_strips_the_first_one():
    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    words.decoder = decoders.Metaspace()
    words.add_special_tokens(["<pad>"])
    assert transcribe([0, 2, 1], [1, 2], tokenizer=words)[0] == ["one", "", " two"]
    for preceding_ids in [0], [0, 2, 2, 2, 2]:
        assert transcribe([1], [], tokenizer=words, preceding_ids=preceding_ids)[0] == [" two"]
