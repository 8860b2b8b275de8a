"""What the target is asked for training, and what is stored of its answers."""

import json

import pytest
import torch

from eyrie.cluster.errors import StartupError
from eyrie.deploy.cli.train.conversations import find_conversations
from eyrie.models.training.recorder import Recorder
from tests.kit import tiny
from tests.kit.rig import Rig, make_plan, message
from tests.kit.tiny import TALL, WIDE
from tests.kit.training import examples, train, write_lines

QUICK = ["--max-tokens", 6, "--epochs", 1]
WORDS = tiny.tokenizer()


def image(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def test_the_recorded_states_are_transformers_after_prefix_hits_and_preemptions(
    vision_model, oracle
):
    recorder = Recorder((2, 4, 8), make_plan(vision_model)[0].target.spec)
    rig = Rig(vision_model, recorder, num_pages=24, max_num_batched_tokens=20)
    rig.answer(WIDE, "What")
    prompts = [(WIDE, "What is it?"), (WIDE, "Why?"), ("Hello",)]
    requests = [rig.add(*parts, max_tokens=30) for parts in prompts]
    rig.run()
    assert requests[0].num_cached_tokens > 0 < rig.stats.preemptions
    for parts, request in zip(prompts, requests, strict=True):
        example = recorder.take(request.id, request.token_ids, request.num_prompt_tokens)
        _, aux_layer_ids = oracle.forward(parts, example.completion_ids[:-1].tolist())
        expected = torch.cat([aux_layer_ids[at] for at in (2, 4, 8, 8)], -1)
        torch.testing.assert_close(example.states.float(), expected, atol=1e-4, rtol=2**-8)


def test_the_target_takes_every_assistant_turn_itself(text_model, tmp_path):
    turns = [("system", "S"), ("user", "One"), ("assistant", "theirs"), ("user", "Two")]
    chat = [{"role": role, "content": text} for role, text in [*turns, ("assistant", "last")]]
    assert train(text_model, tmp_path / "out", write_lines(tmp_path / "d", chat, "x"), *QUICK) == 0
    _, first, second = sorted(examples(tmp_path / "out"), key=lambda e: e.num_prompt_tokens)
    own = WORDS.decode(first.completion_ids, skip_special_tokens=True).strip()
    prompt = WORDS.decode(second.token_ids[: second.num_prompt_tokens], skip_special_tokens=True)
    assert prompt == f"s:Su:Onea:{own}u:Twoa:"


def test_bad_lines_are_named_skipped_and_counted(vision_model, tmp_path, capsys):
    (tmp_path / "wide.png").write_bytes(WIDE)
    (tmp_path / "broken.png").write_text("not an image")
    lines = {
        json.dumps({"messages": image("wide.png"), "source": "other keys are ignored"}): None,
        json.dumps({"messages": [message(TALL, "?")]}): None,
        "": None,
        json.dumps({"messages": [message("Text alone")]}): None,
        '{"messages": [': "it is not JSON",
        "[" * 100_000: "recursion",
        json.dumps({"messages": [message("cut \ud83d")]}): None,
        '["messages"]': 'not an object with "messages"',
        json.dumps({"messages": image("data:\ud800")}): "image 1 cannot be used",
        json.dumps(
            {"messages": [message(WIDE)], "mm_processor_kwargs": {"rescale_factor": 1e38}}
        ): ("overflowed"),
        json.dumps({"messages": [{"role": "judge", "content": "x"}]}): "messages.0.role",
        json.dumps({"messages": [message("x", role="system")]}): "no user message",
        json.dumps({"messages": image("absent.png")}): "there is no file",
        json.dumps({"messages": image("https://example.invalid/a.png")}): "URLs are not fetched",
        json.dumps({"messages": image("broken.png")}): "image 1 cannot be used",
        json.dumps({"messages": [message("x" * 600)]}): "maximum context length",
        json.dumps({"messages": image("wide.png"), "mm_processor_kwargs": {"size": 0}}): "size",
    }
    (tmp_path / "d").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert (
        train(vision_model, tmp_path / "out", tmp_path / "d", *QUICK, "--image-links", "off") == 0
    )
    *skips, summary = capsys.readouterr().out.splitlines()
    reasons = {int(line.split()[2]): line for line in skips}
    causes = {number: cause for number, cause in enumerate(lines.values(), 1) if cause}
    assert reasons.keys() == causes.keys()
    for number, cause in causes.items():
        assert cause in reasons[number]
    assert summary.endswith(f"Skipped: {len(causes)}.")
    assert len(examples(tmp_path / "out")) == 4


def test_a_line_may_have_its_own_image_settings(vision_model, tmp_path):
    one_tile = {"mm_processor_kwargs": {"size": {"longest_edge": 16}}}
    lines = [{"messages": [message(WIDE)]}, {"messages": [message(TALL)]} | one_tile]
    (tmp_path / "d").write_text("\n".join(map(json.dumps, lines)))
    assert train(vision_model, tmp_path / "out", tmp_path / "d", *QUICK) == 0
    prompts = (e.token_ids[: e.num_prompt_tokens] for e in examples(tmp_path / "out"))
    assert sorted(int((prompt == tiny.IMAGE).sum()) for prompt in prompts) == [4, 12]


def test_an_image_is_held_out_whole_and_a_copy_counts_once(tmp_path):
    for name, content in {"a": WIDE, "b": TALL, "copy": WIDE}.items():
        (tmp_path / f"{name}.png").write_bytes(content)
    chats = [[message(image, text)] for text in "wxyz" for image in (WIDE, TALL)]
    for data in tmp_path, write_lines(tmp_path / "d", *chats, chats[0]):
        found = find_conversations(data, 4, skip=None)
        assert [c.is_held_out for c in found] == [True] * 4 + [False] * 4
        assert len({c.read()[0].content[0].image_url.url for c in found[:4]}) == 1


def test_what_is_held_out_stays_so_when_the_data_grows(tmp_path):
    def held_out(numbers):
        chats = ([message("Hi"), message("", role="assistant"), message(str(n))] for n in numbers)
        found = find_conversations(write_lines(tmp_path / "d", *chats), 1, skip=None)
        return {c.identity for c in found if c.is_held_out}

    assert len(held_out(range(200))) > 3
    assert held_out(range(200)) < held_out(range(-99, 200))


def test_only_the_states_that_the_drafter_reads_are_stored(text_model, tmp_path, capsys):
    data = write_lines(tmp_path / "d", "x" * 300, "y" * 200)
    assert train(text_model, tmp_path / "out", data, *QUICK) == 0
    assert [len(example.states) for example in examples(tmp_path / "out")] == [128 + 5] * 2

    (damaged := next((tmp_path / "out" / "features").iterdir())).write_bytes(b"")
    assert train(text_model, tmp_path / "out", data, *QUICK) == 1
    assert f"{damaged} is damaged" in capsys.readouterr().err


def test_the_built_in_chats_are_distinct_and_well_formed():
    found = find_conversations(None, 4, skip=None)
    assert len(found) > 3000
    assert {conversation.read()[0].role for conversation in found} == {"user"}


def read_lines(path):
    """Each conversation by its line's number, and likewise the reasons for those skipped."""
    skipped = {}
    found = find_conversations(path, 1, skipped.__setitem__)
    return (
        {int(conversation.origin.split()[1]): conversation for conversation in found},
        {int(origin.split()[1]): reason for origin, reason in skipped.items()},
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "layout", ["{}\n{}", "{}\r\n{}\r\n", "\r\n{}\n \t\n\n{}\n\n", "{}\n\ufeff{}\n"], ids=ascii
)
def test_lines_as_people_save_them_read_as_clean_ones(tmp_path, encoding, layout):
    def read(path):
        return [(c.identity, c.read()) for c in find_conversations(path, 1, skip=None)]

    chats = [message("Ċ😀\u2028" * 5000)], [message(WIDE, "?")]
    lines = (json.dumps({"messages": chat}, ensure_ascii=False) for chat in chats)
    (tmp_path / "saved").write_bytes(("\ufeff" + layout.format(*lines)).encode(encoding))
    assert read(tmp_path / "saved") == read(write_lines(tmp_path / "clean", *chats))


def test_a_line_in_another_encoding_spoils_only_itself(tmp_path):
    lines = (json.dumps({"messages": [message(text)]}, ensure_ascii=False) for text in "aéb")
    (tmp_path / "d").write_bytes("\n".join(lines).encode("latin-1"))
    found, skipped = read_lines(tmp_path / "d")
    assert [found[number].read()[0].content[0].text for number in (1, 3)] == ["a", "b"]
    assert "can't decode byte 0xe9" in skipped[2]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("messages", "mesages"),
        ("mm_processor_kwargs", "mm_procesor_kwargs"),
        ("content", "contnet"),
        ("role", "Role"),
        ("url", "urls"),
    ],
)
def test_a_misspelt_key_is_named_and_an_unrelated_one_is_let_be(tmp_path, right, wrong):
    part = {"type": "text", "text": "?", "image_id": 1}
    messages = [*image("data:,"), {"role": "user", "content": [part], "context": "", "weight": 1}]
    line = json.dumps({"id": 1, "messages": messages, "message_id": 2, "mm_processor_kwargs": {}})
    lines = line, line.replace(f'"{right}"', f'"{wrong}"'), json.dumps({"messages": [message("")]})
    (tmp_path / "d").write_text("\n".join(lines))
    assert read_lines(tmp_path / "d")[1] == {
        2: f"'{wrong}' is not a known key; did you mean '{right}'?"
    }


def test_empty_images_and_broken_links_are_each_named(tmp_path):
    for name, content in {"a": WIDE, "b": TALL, "empty": b"", "void": b""}.items():
        (tmp_path / f"{name}.png").write_bytes(content)
    (tmp_path / "gone.png").symlink_to("absent")
    skipped = {}
    assert len(find_conversations(tmp_path, 1, skipped.__setitem__)) == 2
    assert list(skipped) == [repr(str(tmp_path / f"{n}.png")) for n in ("empty", "gone", "void")]


def test_a_bad_image_in_a_folder_is_named(vision_model, tmp_path, capsys):
    for number, image in enumerate([WIDE, b"broken", TALL, tiny.OTHER_WIDE]):
        (tmp_path / f"{number}.png").write_bytes(image)
    assert train(vision_model, tmp_path / "out", tmp_path, *QUICK) == 0
    skip, summary = capsys.readouterr().out.splitlines()
    assert "1.png': image 1 cannot be used" in skip
    assert summary.endswith("Skipped: 1.")


def test_a_utf_16_file_that_is_cut_short_is_refused_in_one_line(tmp_path):
    (tmp_path / "d").write_bytes('{"prompt": "a"}\n{"prompt": "b"}'.encode("utf-16")[:-1])
    with pytest.raises(StartupError, match="is not valid text"):
        find_conversations(tmp_path / "d", 1, skip=None)
