"""An answer that is sent back with a follow-up."""

from functools import cache

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.kit import templates, tiny
from tests.kit.real import CAT
from tests.kit.rig import Rig, message, output
from tests.kit.templates import Prompter, assistant, call, user

Q, U = user("Q"), user("U")


def merging_tokenizer(pre_tokenizer=None, decoder=None):
    """Its merges span the end of a generation prompt, as those of published vocabularies do."""
    merges = [("\n", "\n"), (":", "{"), (":", "<"), (" ", " "), (" ", "A"), ("▁", "A")]
    words = [*map(chr, range(128)), "▁", *map("".join, merges)]
    backend = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoder or decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@cache
def prompter(name):
    return Prompter(getattr(templates, name), merging_tokenizer())


def assert_follow_up_continues(ours, written, answer):
    expected = [*ours.ids(Q), *ours.tokenizer.encode(written), ours.tokenizer.eos_token_id]
    assert ours.ids(Q, answer, U)[: len(expected)] == expected


@pytest.mark.parametrize("name", ["PADDED", "TRIMMING"])
@pytest.mark.parametrize("text", [" A", "  A", "\nA", " A\n\n", '{"A": 1}', "[1] "])
def test_a_follow_up_begins_with_the_tokens_that_the_model_read_and_wrote(name, text):
    assert_follow_up_continues(prompter(name), text, assistant(text))


def test_a_required_call_is_written_back_without_a_space():
    written = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    assert_follow_up_continues(prompter("PADDED"), written, assistant(tool_calls=[call("a", "{}")]))


def test_an_answer_gets_the_same_tokens_whether_or_not_the_client_trimmed_its_start():
    ours = prompter("PADDED")
    assert ours.ids(Q, assistant("A"), U) == ours.ids(Q, assistant(" A"), U)


def test_only_answers_are_kept_from_the_template_s_padding_and_trimming():
    assert prompter("PADDED").text(user(" Q")) == "user:  Q</s>assistant:"
    assert prompter("TRIMMING").text(user(" Q ")) == "user\nQ</s>assistant\n"


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_adds_no_space_before_an_answer(scheme):
    steps = (kind.Metaspace(prepend_scheme=scheme) for kind in (pre_tokenizers, decoders))
    ours = Prompter(templates.PADDED, merging_tokenizer(*steps))
    assert "assistant:{}</s>" in ours.text(Q, assistant("{}"), U)


def test_reasoning_reaches_a_template_that_reads_it_only_from_a_part():
    answer = assistant("A", reasoning_content="Hm")
    assert "[assistant|[THINK]Hm[/THINK]A]" in prompter("THINKING_PARTS").text(Q, answer, U)
    assert prompter("TRIMMING").ids(Q, answer, U) == prompter("TRIMMING").ids(Q, assistant("A"), U)


def test_a_special_token_in_an_answer_stays_text():
    ours = Prompter(templates.PADDED)
    token_ids = ours.ids(Q, assistant(" <image> <"), U)
    assert tiny.IMAGE not in token_ids
    assert "assistant: <image> <<end_of_utterance>" in ours.tokenizer.decode(token_ids)


@pytest.mark.real
def test_smolvlm_finds_its_whole_history_in_the_cache():
    rig = Rig(None, "none")
    question = message(CAT, "Describe this image in detail.")
    first = rig.add(messages=[question], max_tokens=64)
    rig.run()
    answer = rig.input_processor.prompts.tokenizer.decode(output(first))
    history = [question, message(answer, role="assistant"), message("Shorter.")]
    second = rig.add(messages=history, max_tokens=1)
    rig.run()
    assert second.token_ids[: len(first.token_ids)] == first.token_ids
    assert second.num_cached_tokens >= len(first.token_ids) - rig.plan.scheduler_config.page_size
