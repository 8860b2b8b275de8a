import asyncio
import shutil
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import RequestError, StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.protocol.bodies import ChatBody, CompletionBody
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.deploy.media import layouts
from eyrie.deploy.structured import text_grammar
from tests.kit import tiny
from tests.kit.oracle import oracle_for
from tests.kit.rig import admit, chat, make_plan, message, process, replies
from tests.kit.tiny import TALL, WIDE

BYTES = tiny.tokenizer().backend_tokenizer


def admission_for(model, **options):
    settings = Settings(model=str(model), **options)
    return InputProcessor(settings, PipelinePlan.build(settings))


@pytest.fixture(scope="module")
def input_processor(vision_model):
    return make_plan(vision_model)[1]


@pytest.mark.parametrize(
    "parts",
    [("Hi <",), (WIDE,), ("a", WIDE, TALL, "b", WIDE), (tiny.image(0, (1, 1)), "<b>é</b>")],
    ids=range(4),
)
def test_prompt_ids_equal_the_processors(input_processor, oracle, parts):
    assert admit(input_processor, *parts).token_ids == oracle.inputs(*parts).input_ids[0].tolist()


def test_a_text_models_prompt_ids_equal_the_tokenizers(text_model):
    expected = oracle_for(text_model).inputs("a", "b").input_ids[0].tolist()
    assert admit(make_plan(text_model)[1], "a", "b").token_ids == expected


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize("before", [True, False])
def test_a_typed_image_marker_stays_text_and_the_image_keeps_its_slot(
    input_processor, role, before
):
    def prompt(typed):
        turns = [message(typed, role=role), message(typed, WIDE, typed)]
        return admit(input_processor, messages=turns if before else turns[::-1])

    typed, harmless = prompt("<image>"), prompt("(image)")
    assert typed.images[0].positions == harmless.images[0].positions
    assert typed.token_ids.count(tiny.IMAGE) == len(typed.images[0].positions)
    assert BYTES.decode(typed.token_ids).count("<image>") == 3


FRAGMENTS = st.sampled_from(["<", "s", ">", "<s>", "<ima", "ge>", "<end_of_utterance>", " ", "\n"])


@given(st.lists(st.lists(FRAGMENTS, max_size=4).map("".join), min_size=1, max_size=4))
def test_no_text_in_any_parts_becomes_a_special_token(input_processor, parts):
    token_ids = admit(input_processor, *parts).token_ids
    assert [token for token in token_ids if token >= tiny.BOS] == [tiny.BOS, tiny.EOS]
    assert BYTES.decode(token_ids) == f"u:{''.join(parts)}a:"


def test_a_raw_prompts_special_tokens_are_special(input_processor):
    request = asyncio.run(
        process(input_processor, CompletionBody.parse({"prompt": "<s>"}))
    ).message.requests[0]
    assert request.token_ids == [tiny.BOS]


def test_a_known_image_is_not_decoded_again(vision_model, monkeypatch):
    fresh, decoded, decode = admission_for(vision_model), [], layouts.decode_image
    monkeypatch.setattr(layouts, "decode_image", lambda d, _: decoded.append(d) or decode(d))
    for parts in (WIDE,), ("Again", WIDE, TALL), (TALL,):
        admit(fresh, *parts)
    assert decoded == [WIDE, TALL]


def test_slow_images_block_nobody_and_are_dropped_on_cancel(vision_model, monkeypatch):
    fresh, decoded, decode = admission_for(vision_model), [], layouts.decode_image
    asyncio.run(process(fresh, ChatBody.parse(chat(WIDE))))
    may_finish = threading.Event()

    def slowly(data, page):
        decoded.append(data)
        assert may_finish.wait(60)
        return decode(data)

    async def run():
        bodies = [chat(tiny.image(n + 10), TALL) for n in range(20)]
        slow = [asyncio.create_task(process(fresh, ChatBody.parse(body))) for body in bodies]
        while len(decoded) < 2:
            for parts in ("Hi",), (WIDE,):
                await process(fresh, ChatBody.parse(chat(*parts)))
        for task in slow[1:]:
            task.cancel()
        await asyncio.wait(slow[1:])
        may_finish.set()
        return await slow[0]

    monkeypatch.setattr(layouts, "decode_image", slowly)
    assert len(asyncio.run(run()).message.requests[0].images) == 2
    assert len(decoded) <= 4  # of 21: the two that had begun, and the survivor's


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        (ChatBody, b'{"messages": [%s0]}'),
        (ChatBody, b'{"messages": [{"role": "user", "content": [%s0]}]}'),
        (CompletionBody, b'{"prompt": "a", "stop": [%s0]}'),
        (CompletionBody, b'{"prompt": [%s0]}'),
    ],
    ids=["messages", "content", "stop", "prompt"],
)
def test_a_long_list_of_bad_items_costs_one_error(kind, template):
    tracemalloc.start()
    with pytest.raises(RequestError):
        kind.parse(template % (b"0.5," * 9000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5e6


def test_a_body_of_countless_parts_is_refused_before_they_are_validated():
    messages = [{"role": "user", "content": [{}] * 1000}] * 11
    with pytest.raises(RequestError, match="more than 10,000 parts"):
        ChatBody.parse({"messages": messages})


def test_a_template_that_fails_gives_a_400(text_model, tmp_path):
    shutil.copytree(text_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].missing | tojson }}")
    with pytest.raises(RequestError, match="chat template refused"):
        admit(admission_for(tmp_path), "Hi")


STRICT_TEMPLATE = (  # as Pixtral's: strings outside user turns, and text under "content"
    "{% for m in messages %}{% if m.role != 'user' %}{{ '[' + m.content + ']' }}"
    "{% elif m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.content if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}{% endfor %}"
)
PARTS_TEMPLATE = (  # as SmolVLM's, which drops a string
    "{% for m in messages %}{{ '[' if m.role != 'user' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' if part.type == 'image' }}{% endfor %}"
    "{{ ']' if m.role != 'user' }}{% endfor %}"
)


@pytest.mark.parametrize("template", [STRICT_TEMPLATE, PARTS_TEMPLATE], ids=["strict", "parts"])
def test_every_turn_reaches_a_template_in_the_form_it_takes(vision_model, tmp_path, template):
    shutil.copytree(vision_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(template)
    turns = [message("a", "b", role="system"), message(WIDE, "c"), message("d", role="assistant")]
    request = admit(admission_for(tmp_path), messages=[*turns, message("e")])
    assert BYTES.decode(request.token_ids).replace("\n", "") == "[ab]c[d]e"


def test_qwens_pixel_limits_are_spelt_as_in_vllm(model_of):
    limited = admission_for(model_of("qwen3_vl"), mm_processor_kwargs={"max_pixels": 256})
    assert admit(limited, tiny.image(0, (64, 64))).images[0].grid == (2, 2)
    with pytest.raises(StartupError, match="patch_size must be 4"):
        admission_for(model_of("qwen3_vl"), mm_processor_kwargs={"patch_size": 8})


def test_a_prompt_past_the_context_gets_openais_words_and_advice_that_applies(vision_model):
    small = admission_for(vision_model, kv_cache_memory_bytes=30_000)
    words = f"This model's maximum context length is {small.max_model_len} tokens"
    for parts, mentions_images in (["a" * 20], False), ([WIDE, "a" * 5], True):
        with pytest.raises(RequestError, match=f"{words}.*--kv-cache-memory-bytes") as refusal:
            admit(small, *parts)
        assert refusal.value.code == "context_length_exceeded"
        assert ("image" in str(refusal.value)) == mentions_images


def test_max_tokens_past_the_context_ends_there_with_length(text_model):
    short = admission_for(text_model, max_model_len=24)
    (reply,) = replies(
        [chat("Hi", max_tokens=32_000, ignore_eos=True)], text_model, input_processor=short
    )
    assert reply.finish_reason == "length"
    assert reply.usage.prompt_tokens + len(reply.token_ids) == 24


def test_a_template_that_leaves_nothing_between_two_images_gives_a_400(model_of, tmp_path):
    shutil.copytree(model_of("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("<image>", "<|image_pad|>"))
    input_processor = admission_for(tmp_path)
    assert len(admit(input_processor, WIDE, " ", WIDE).images) == 2
    with pytest.raises(RequestError, match="no token between images 1 and 2"):
        admit(input_processor, WIDE, WIDE)


def test_grammars_on_trial_hold_up_no_other_request(input_processor, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(text_grammar, "_tried", lambda _: released.wait())

    def ask(**fields):
        return process(input_processor, ChatBody.parse(chat("Hi", **fields)))

    async def overtake():
        # asyncio's own pool has at most 32 threads.
        held = asyncio.gather(*(ask(guided_regex="a") for _ in range(32)))
        try:
            for _ in range(2):  # the first may pass while the others are still tokenised
                await asyncio.wait_for(ask(), 30)
            assert not held.done()
        finally:
            released.set()
            await held

    asyncio.run(overtake())


def test_an_images_key_covers_the_preprocessing_settings(vision_model, input_processor):
    variants = [{}, {"size": {"longest_edge": 16}}, {"image_mean": [0.1, 0.2, 0.3]}]
    images = [
        admit(admission_for(vision_model, mm_processor_kwargs=variant), WIDE).images[0]
        for variant in variants
    ]
    assert [len(image.positions) for image in images] == [12, 4, 12]
    assert len({image.digest for image in images}) == 3
    assert images[0].digest == admit(input_processor, WIDE).images[0].digest


@pytest.mark.parametrize(
    "kwargs",
    [{"size": "big"}, {"sise": {"longest_edge": 16}}, {"max_image_size": {"longest_edge": 8}}],
    ids=str,
)
def test_bad_preprocessing_settings_are_refused_at_start_up(vision_model, kwargs):
    with pytest.raises(StartupError, match="--mm-processor-kwargs"):
        admission_for(vision_model, mm_processor_kwargs=kwargs)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 3), (200, 1), (1, 2001)])
def test_odd_sizes_are_laid_out(input_processor, size):
    assert admit(input_processor, tiny.to_file(Image.new("RGB", size))).images[0].positions


def test_the_image_limit_counts_all_turns(vision_model):
    limited = admission_for(vision_model, limit_mm_per_prompt={"image": 1})
    with pytest.raises(RequestError, match="2 images; --limit-mm-per-prompt allows 1"):
        admit(limited, messages=[message(WIDE), message(TALL)])


def test_a_text_model_refuses_images(text_model):
    with pytest.raises(RequestError, match="takes no images"):
        admit(make_plan(text_model)[1], WIDE)
