"""The fields that vLLM adds to OpenAI's, against transformers where that has an answer."""

import json
import re

import pytest

from eyrie.cluster.errors import RequestError
from eyrie.cluster.scheduler.scheduler import Scheduler
from eyrie.deploy.chat.length import LengthLimit
from eyrie.deploy.chat.truncation import Truncation
from eyrie.deploy.media.urls import to_data_url
from tests.kit import tiny
from tests.kit.oracle import Oracle, oracle_for
from tests.kit.output_formats import Answer
from tests.kit.routed import CHAT, routed

COMPLETIONS = "/v1/completions"
QUESTION = {"role": "user", "content": "Name a bird."}
PREFILL = {"role": "assistant", "content": "The bird is "}
FILE = tiny.image(0)
IMAGE = {"type": "image_url", "image_url": to_data_url(FILE)}
TEXT = {"type": "text", "text": "What is it?"}
SEEING = [{"role": "user", "content": [IMAGE, TEXT]}]


@pytest.fixture(scope="module")
def http(vision_model):
    with routed(vision_model) as http:
        yield http


def post(http, path=CHAT, status=200, **fields):
    prompt = {"prompt": "An eagle nests"} if path == COMPLETIONS else {"messages": [QUESTION]}
    response = http.post(path, json=prompt | {"temperature": 0, "max_tokens": 4} | fields)
    assert response.status_code == status, response.text
    if fields.get("stream"):
        return [json.loads(e.removeprefix("data: ")) for e in response.text.split("\n\n")[:-2]]
    return response.json() if status == 200 else response.json()["error"]


def prompt_of(http, path=CHAT, **fields):
    """The ids that the model got, from the second on."""
    body = post(http, path, prompt_logprobs=0, **fields)
    positions = (body if path == CHAT else body["choices"][0])["prompt_logprobs"]
    return [int(token_id) for (token_id,) in positions[1:]]


def test_a_chats_prompt_logprobs_are_the_models_with_ranks(http, vision_model):
    oracle, parts = oracle_for(vision_model), (FILE, TEXT["text"])
    token_ids = oracle.inputs(*parts).input_ids[0].tolist()
    post(http, messages=SEEING)  # fills the prefix cache
    body = post(http, messages=SEEING, prompt_logprobs=2, n=2)
    first, *positions = body["prompt_logprobs"]
    assert first is None
    rows = oracle.forward(parts)[0].log_softmax(-1)[:-1]
    for own, row, position in zip(token_ids[1:], rows, positions, strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(map(int, position)) == list(dict.fromkeys([own, *order[:2]]))
        for token_id, entry in position.items():
            assert entry["logprob"] == pytest.approx(row[int(token_id)].item(), abs=1e-3)
            near = [(row > row[int(token_id)] + slack).sum() for slack in (1e-3, -1e-3)]
            assert near[0] < entry["rank"] <= near[1]
    assert positions[-1][str(token_ids[-1])]["decoded_token"] == ":"
    chunks = post(http, messages=SEEING, prompt_logprobs=0, stream=True)
    assert [len(c["prompt_logprobs"]) for c in chunks if "prompt_logprobs" in c] == [len(token_ids)]


def test_an_echo_may_generate_nothing_and_keeps_its_own_count_of_logprobs(http):
    body = post(http, COMPLETIONS, echo=True, max_tokens=0, logprobs=0, prompt_logprobs=3, n=2)
    assert body["usage"]["completion_tokens"] == 0
    for choice in body["choices"]:
        assert (choice["text"], choice["finish_reason"]) == ("An eagle nests", "length")
        tops, ranked = choice["logprobs"]["top_logprobs"], choice["prompt_logprobs"]
        assert len(tops) == len(ranked) == body["usage"]["prompt_tokens"]
        assert {len(top) for top in tops[1:]} == {1}
        assert {len(position) for position in ranked[1:]} <= {3, 4}
    assert post(http, COMPLETIONS, 400, max_tokens=0)["param"] == "max_tokens"


def test_tokenizer_info_has_what_lm_eval_reads(http, vision_model):
    processor, info = oracle_for(vision_model).processor, http.get("/tokenizer_info").json()
    assert info["chat_template"] == processor.chat_template
    for name in "bos_token", "eos_token", "pad_token":
        assert info[name] == getattr(processor.tokenizer, name)


@pytest.mark.parametrize(
    ("kind", "source", "pattern"),
    [
        ("regex", r"^[0-9]{2}/\d\.$", r"\d\d/\d\."),
        ("choice", ['say "yes"', "n.o|"], r'say "yes"|n\.o\|'),
        ("grammar", 'root ::= "(" item ")"\nitem ::= "x" | [0-9]', r"\([x\d]\)"),
        ("grammar", '?start: "<" NAME ">"\nNAME: /[ab]{3}/', "<[ab]{3}>"),
        ("json", '{"enum": [17]}', "17"),
    ],
)
def test_structured_outputs_hold_in_both_spellings(http, kind, source, pattern):
    chat = post(http, max_tokens=20, structured_outputs={kind: source})["choices"][0]
    raw = post(http, COMPLETIONS, max_tokens=20, **{f"guided_{kind}": source})["choices"][0]
    assert re.fullmatch(pattern, chat["message"]["content"])
    assert re.fullmatch(pattern, raw["text"])
    assert chat["finish_reason"] == raw["finish_reason"] == "stop"


def test_reasoning_may_precede_a_choice():
    answer = Answer("<think></think>", structured_outputs={"choice": ["yes", "no"]})
    for text, is_allowed in ("<think>Hm</think>\nno", True), ("yes", True), ("maybe", False):
        matcher = answer.matcher()
        assert matcher.consume_tokens(answer.tokenizer.encode(text).ids) == is_allowed
    assert answer.read("<think>Hm</think>\nno") == ("no", "Hm", [])


# Compiled in the server, the first would overflow its stack and the second would take hours.
_CHAIN = "start: a0\n" + "".join(f"a{n}:a{n + 1}\n" for n in range(2700)) + 'a2700: "a"'
_DOUBLING = "start: A0\n" + "".join(f"A{n}:A{n + 1} A{n + 1}\n" for n in range(40)) + 'A40: "a"'


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "(?=a)b"}, "guided_regex"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_grammar": _DOUBLING}, "guided_grammar"),
        ({"guided_grammar": _CHAIN}, "guided_grammar"),
        ({"guided_choice": ["a" * 20000] * 2}, "guided_choice"),
        ({"guided_json": {"$ref": "#/missing"}}, "guided_json"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"continue_final_message": True}, "messages"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "mm_processor_kwargs.do_resize"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 10**6}}}, "mm_processor_kwargs"),
        (
            {"mm_processor_kwargs": {"size": {"longest_edge": 1}}},
            "mm_processor_kwargs.size.longest_edge",
        ),
        ({"mm_processor_kwargs": {"max_patches": 1}}, "mm_processor_kwargs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, fields, param):
    assert post(http, status=400, messages=SEEING, **fields)["param"] == param


@pytest.mark.parametrize("is_continued", [False, True])
def test_a_conversation_ends_as_in_transformers(http, vision_model, is_continued):
    ending = {"add_generation_prompt": False, "continue_final_message": is_continued}
    messages, processor = [QUESTION, PREFILL], oracle_for(vision_model).processor
    expected = processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, **ending
    ).input_ids
    assert post(http, "/tokenize", messages=messages, **ending)["tokens"] == expected
    assert prompt_of(http, messages=messages, **ending) == expected[1:]


def test_anthropics_prefill_continues_the_last_message(http):
    messages = [QUESTION, PREFILL]
    chat = post(http, messages=messages, continue_final_message=True)
    (block,) = post(http, "/v1/messages", messages=messages)["content"]
    assert block["text"] == chat["choices"][0]["message"]["content"]
    counted = post(http, "/v1/messages/count_tokens", messages=messages)
    assert counted["input_tokens"] == chat["usage"]["prompt_tokens"]


def test_a_continuation_is_content_with_its_spaces():
    continued = {"messages": [QUESTION, PREFILL], "continue_final_message": True}
    answer = Answer("<think></think>", prompt="<think>", **continued)
    assert answer.read(" an eagle") == (" an eagle", "", [])


@pytest.mark.parametrize(
    "settings", [{"do_image_splitting": False}, {"size": {"longest_edge": 16}}]
)
def test_image_settings_are_the_processors_and_have_their_own_cache(http, vision_model, settings):
    usual, oracle = prompt_of(http, messages=SEEING), Oracle(vision_model, **settings)
    fields = {"messages": SEEING, "mm_processor_kwargs": settings, "return_tokens": True}
    body = post(http, **fields)
    assert body["usage"]["prompt_tokens"] < len(usual)
    answer = [token["id"] for token in body["choices"][0]["tokens"]]
    oracle.assert_greedy([FILE, TEXT["text"]], 4, answer)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_one_end_and_drops_an_image_whole(http, side):
    messages = [{"role": "user", "content": [TEXT, IMAGE, TEXT]}]
    whole = post(http, "/tokenize", messages=messages)["tokens"]
    bare = post(http, "/tokenize", messages=[{"role": "user", "content": [TEXT, TEXT]}])["tokens"]
    num_before = next(at for at, token in enumerate(bare) if token != whole[at])
    num_beside = len(bare) - num_before if side == "left" else num_before
    num_with_image = num_beside + len(whole) - len(bare)
    for asked, kept in (3, 3), (num_with_image - 1, num_beside), (num_with_image, num_with_image):
        actual = prompt_of(
            http, messages=messages, truncate_prompt_tokens=asked, truncation_side=side
        )
        assert actual == (whole[-kept:] if side == "left" else whole[:kept])[1:]


def test_a_truncated_prompt_leaves_room_and_is_echoed_as_it_was_read(http):
    context = http.get("/v1/models").json()["data"][0]["max_model_len"]
    fields = {
        "prompt": "x" * 3 * context + "yz",
        "max_tokens": context - 2,
        "stop_token_ids": list(range(256)),
    }
    body = post(http, COMPLETIONS, truncate_prompt_tokens=-1, echo=True, **fields)
    assert body["usage"]["prompt_tokens"] == 2
    assert body["choices"][0]["text"].startswith("yz")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_far_beyond_the_context_can_be_truncated(side):
    tokenizer, text = tiny.tokenizer().backend_tokenizer, " ".join(map(str, range(20_000)))
    limit, truncation = LengthLimit(tokenizer, 4096), Truncation(4000, side)
    with pytest.raises(RequestError):
        limit.encode(tokenizer, text, True)
    whole = tokenizer.encode(text).ids
    expected = whole[-4000:] if side == "left" else whole[:4000]
    assert limit.encode(tokenizer, text, True, truncation) == expected


def test_the_scheduler_gets_the_priority_and_never_the_callers_id(http, monkeypatch):
    added, add = [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda self, new: (added.append(new), add(self, new)))
    assert post(http, request_id="mine", priority=-3)["id"] == "chatcmpl-mine"
    assert post(http, COMPLETIONS, request_id="mine")["id"] == "cmpl-mine"
    fields = {"input": "Hi", "max_output_tokens": 1, "request_id": "mine", "priority": 2}
    assert http.post("/v1/responses", json=fields).json()["id"] == "mine"
    assert [request.priority for request in added] == [-3, 0, 2]
    assert len({request.id for request in added}) == 3
