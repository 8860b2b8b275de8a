"""Training data as other trainers and data sets write it."""

import base64
import json

import pytest
from anyio.from_thread import start_blocking_portal

from eyrie.cluster.errors import StartupError
from eyrie.deploy.cli.train.conversations import find_conversations
from tests.kit import sites, tiny
from tests.kit.rig import message
from tests.kit.tiny import TALL, WIDE
from tests.kit.training import CALLING_TEMPLATE, examples, train

QUICK = ["--max-tokens", 4, "--epochs", 1]
FILLERS = [{"messages": [message(text)]} for text in ("filler", "another filler")]
ANSWER = message("theirs", role="assistant")
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"in": {}}}}
CALL = {"name": "weather", "arguments": {"in": "Oslo"}}


def said(*turns):
    return [
        {"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)
    ]


def shared(*turns):
    return [{"from": turn["role"], "value": turn["content"]} for turn in said(*turns)]


def write(folder, *records):
    for name, content in {"wide.png": WIDE, "tall.png": TALL}.items():
        (folder / name).write_bytes(content)
    (folder / "data").write_text("\n".join(map(json.dumps, records)))
    return folder / "data"


def read(folder, record):
    """Its conversation, or the reason why it is skipped."""
    skipped = {}
    found = find_conversations(write(folder, record, *FILLERS), 1, skipped.__setitem__)
    own = [conversation for conversation in found if conversation.origin.startswith("line 1 ")]
    (result,) = [*own, *skipped.values()]
    return result


def asked(conversation):
    """Of the data's answers, only the places count."""
    messages = [None if each.role == "assistant" else each for each in conversation.read()]
    return messages if messages[-1] else messages[:-1]


FORMS = {
    "an imagefolder": ({"question": "Why?", "file_name": "wide.png"}, [message(WIDE, "Why?")]),
    "an image_url": ({"question": "Why?", "image_url": "wide.png"}, [message(WIDE, "Why?")]),
    "Dolly": ({"instruction": "Add.", "context": "1, 2"}, [message("Add.\n1, 2")]),
    "a tag as a word, and tools as labels": (
        {"messages": said("user", "Is <image> in SVG?"), "tools": ["python"]},
        [message("Is <image> in SVG?")],
    ),
    "LLaMA-Factory": (
        {
            "messages": said("user", "<image>One?", "assistant", "1", "user", "Two?<image>"),
            "images": ["wide.png", "tall.png"],
        },
        [message(WIDE, "One?"), ANSWER, message("Two?", TALL)],
    ),
    "ms-swift without tags": (
        {"messages": said("system", "S", "user", "Why?"), "images": ["wide.png", "tall.png"]},
        [message("S", role="system"), message(WIDE, TALL, "Why?")],
    ),
    "ms-swift's query": (
        {"query": "Two?", "response": "2", "history": [["One?", "1"]], "images": "wide.png"},
        [message(WIDE, "One?"), ANSWER, message("Two?")],
    ),
    "ms-swift's grounding": (
        {"messages": said("user", "Find <ref-object>"), "objects": {"ref": ["a cat"]}},
        [message("Find a cat")],
    ),
    "ShareGPT": (
        {"conversations": shared("human", "One?", "gpt", "1", "human", "Two?"), "system": "S"},
        [message("S", role="system"), message("One?"), ANSWER, message("Two?")],
    ),
    "LLaVA": (
        {"id": 7, "image": "wide.png", "conversations": shared("human", "<image>\nWhy?")},
        [message(WIDE, "Why?")],
    ),
    "TRL": (
        {
            "prompt": said(
                "user", [{"type": "text", "text": "A"}, {"type": "image", "text": None}]
            ),
            "completion": said("assistant", "theirs"),
            "images": [{"bytes": base64.b64encode(WIDE).decode(), "path": None}],
        },
        [message("A", WIDE)],
    ),
    "TRL's text": ({"prompt": "Why?", "completion": "theirs"}, [message("Why?")]),
    "TRL's preference": (
        {"chosen": said("user", "Why?", "assistant", "1"), "rejected": []},
        [message("Why?"), ANSWER],
    ),
    "transformers": (
        {"messages": said("user", [{"type": "image", "image": "tall.png"}])},
        [message(TALL)],
    ),
    "Alpaca": ({"instruction": "Add", "input": "1 2", "output": "3"}, [message("Add\n1 2")]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_record_reads_as_its_twin_in_openais_form(tmp_path, form):
    record, messages = FORMS[form]
    conversation = read(tmp_path, record)
    found = conversation.identity, asked(conversation)
    twin = read(tmp_path, {"messages": messages})
    assert found == (twin.identity, asked(twin))


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"images": ["wide.png"]}, 'it has places for 2 images, but "images" lists 1'),
        ({"images": ["wide.png", "absent.png"]}, "there is no file"),
        ({"image_paths": ["wide.png"]}, """read from "images", not from 'image_paths'"""),
        ({"videos": ["a.mp4"]}, "only text and images are supported"),
    ],
)
def test_a_record_is_never_used_without_its_images(tmp_path, more, reason):
    assert reason in read(tmp_path, {"messages": said("user", "<image><image>?")} | more)


def test_a_record_with_a_file_is_skipped(tmp_path):
    message = {"role": "user", "content": [{"type": "file", "file": {"file_data": "QUJD"}}]}
    assert "only text and images are supported" in read(tmp_path, {"messages": [message]})


def test_listed_images_and_links_reach_the_target(vision_model, tmp_path, capsys):
    serving = sites.serving({"/": sites.response(tiny.OTHER_WIDE)})
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(serving) as site:
        sources = "wide.png", "tall.png", site.url()
        records = [{"messages": said("user", "<image>?"), "images": [each]} for each in sources]
        data = write(tmp_path, *records)
        assert train(vision_model, tmp_path / "out", data, *QUICK, "--image-links", "all") == 0
    assert capsys.readouterr().out.endswith("Skipped: 0.\n")
    assert [tiny.IMAGE in example.token_ids for example in examples(tmp_path / "out")] == [True] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_json_array_reads_as_its_lines(tmp_path, encoding):
    records = [record for record, _ in FORMS.values()]
    lines = find_conversations(write(tmp_path, *records), 1, skip=None)
    (array := tmp_path / "array").write_text(json.dumps([*records, 7], indent=2), encoding)
    skipped = {}
    items = find_conversations(array, 1, skipped.__setitem__)
    assert [(c.identity, c.read()) for c in items] == [(c.identity, c.read()) for c in lines]
    assert list(skipped) == [f"item {len(records) + 1} of {str(array)!r}"]

    array.write_text(json.dumps(records, indent=2)[:-9], encoding)
    with pytest.raises(StartupError, match=r"is not a valid JSON array: .* line \d+"):
        find_conversations(array, 1, skip=None)


def test_the_target_answers_a_tools_result_after_the_datas_own_call(tmp_path):
    model = tiny.write_llama(tmp_path / "model")
    (model / "chat_template.jinja").write_text(CALLING_TEMPLATE)
    turns = "human", "Rain?", "function_call", json.dumps(CALL), "observation", "No", "gpt", "Dry"
    sharegpt = {"conversations": shared(*turns), "tools": json.dumps([WEATHER])}
    openai = {
        "messages": [
            message("Rain?"),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "No"},
        ],
        "tools": [{"type": "function", "function": WEATHER}],
    }
    assert read(tmp_path, sharegpt).identity == read(tmp_path, openai).identity
    assert train(model, tmp_path / "out", write(tmp_path, sharegpt, FILLERS[0]), *QUICK) == 0
    prompts = (e.token_ids[: e.num_prompt_tokens] for e in examples(tmp_path / "out"))
    assert sorted(map(tiny.tokenizer().decode, prompts)) == [
        "[weather]u:Rain?a:",
        f"[weather]u:Rain?a:<tool_call>{json.dumps(CALL)}</tool_call>t:Noa:",
        "u:fillera:",
    ]
