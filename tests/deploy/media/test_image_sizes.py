"""An image gets the size that its part asks for, or a smaller one if it would not fit."""

import logging
from dataclasses import replace

import pytest

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine.inputs import InputProcessor
from tests.kit.families import VISION
from tests.kit.oracle import Oracle, assert_same
from tests.kit.rig import Rig, admit, chat, make_plan, message, output, replies
from tests.kit.tiny import WIDE, image

PHOTO = image(7, (176, 128))
# Settings under which PHOTO has many embeddings, in each tiny family.
_TILES, _EDGE, _AREA = ({"size": {"longest_edge": n}} for n in (96, 160, 160**2))
_AREA["size"]["shortest_edge"] = 64
COSTLY = {"idefics3": _TILES, "smolvlm": _TILES, "llama4": {"max_patches": 16}}
COSTLY |= {"llava": _EDGE, "mistral3": _EDGE, "mistral3_latent": _EDGE, "inkling_mm_model": {}}
COSTLY["gemma4"] = {"max_soft_tokens": 140}


def rig_for(model, family, **changes):
    rig = Rig(model, image_settings=COSTLY.get(family, _AREA), **changes)
    rig.input_processor = InputProcessor(Settings(model=str(model)), rig.plan)
    return rig


def within(rig, max_model_len):
    return InputProcessor(
        rig.input_processor.settings, replace(rig.plan, max_model_len=max_model_len)
    )


@pytest.mark.parametrize("family", VISION)
def test_an_image_past_the_context_is_scaled_down_and_then_exact(model_of, family):
    rig = rig_for(model := model_of(family), family)
    whole = admit(rig.input_processor, PHOTO, max_tokens=4)
    just_enough = admit(within(rig, whole.num_prompt_tokens + 4), PHOTO, max_tokens=4)
    assert just_enough.token_ids == whole.token_ids

    rig.input_processor = within(rig, context := whole.num_prompt_tokens * 3 // 4)
    request = rig.add(PHOTO, max_tokens=4, ignore_eos=True)
    rig.run()
    assert context // 3 < len(request.token_ids) <= context
    assert (len(output(request)), request.images[0].is_scaled_down) == (4, True)
    oracle = Oracle(model, **request.images[0].settings)
    assert_same(rig.logits[-1], oracle.forward((PHOTO,), output(request)[:-1])[0][-1:])


def test_the_largest_image_gives_way_and_seldom_changes_size_as_the_chat_grows(model_of):
    input_processor = within(rig_for(model_of("qwen3_vl"), "qwen3_vl"), 200)
    small, large = admit(input_processor, WIDE, " ", PHOTO).images
    assert (small.is_scaled_down, large.is_scaled_down) == (False, True)
    longer = [admit(input_processor, WIDE, " ", PHOTO, "?" * length) for length in range(1, 30)]
    assert len({request.images[1].digest for request in longer}) <= 3


def test_an_image_past_the_encoder_cache_is_scaled_down_and_the_log_says_so(vision_model, caplog):
    usual = admit(make_plan(vision_model)[1], WIDE).images[0]
    plan, _ = make_plan(vision_model, encoder_cache_bytes=usual.num_bytes - 1)
    input_processor = InputProcessor(Settings(model=str(vision_model)), plan)
    with caplog.at_level(logging.INFO, "eyrie.requests"):
        replies(
            [chat(WIDE)],
            vision_model,
            input_processor=input_processor,
            encoder_cache_bytes=usual.num_bytes - 1,
        )
    assert " images=1 images_scaled_down=1 " in caplog.text


def asking_for(file, on_the_part=(), **beside_the_url):
    turn = message(file)
    turn["content"][0] |= dict(on_the_part)
    turn["content"][0]["image_url"] |= beside_the_url
    return [turn]


def test_max_pixels_and_min_pixels_are_honoured_within_the_servers_own_limit(model_of):
    input_processor = rig_for(model_of("qwen3_vl"), "qwen3_vl").input_processor

    def grid(*arguments, **fields):
        return admit(input_processor, messages=asking_for(*arguments, **fields)).images[0].grid

    square, speck = image(0, (320, 320)), image(0, (8, 8))
    assert grid(square, max_pixels=32**2) == grid(square, {"max_pixels": 32**2}) == (4, 4)
    assert grid(square) == grid(square, max_pixels=10**9) == (20, 20)
    assert (grid(speck), grid(speck, min_pixels=32**2)) == ((1, 1), (4, 4))
    with pytest.raises(RequestError, match="min_pixels is 1000000, but it may have at most 25600"):
        grid(speck, min_pixels=10**6)


@pytest.mark.parametrize("name", ["max_pixels", "min_pixels", "resized_width"])
def test_a_size_that_the_processor_lacks_is_refused_by_name(vision_model, name):
    with pytest.raises(RequestError, match=name) as refusal:
        admit(make_plan(vision_model)[1], messages=asking_for(WIDE, {name: 256}))
    assert refusal.value.param == "messages.0.content.0"
