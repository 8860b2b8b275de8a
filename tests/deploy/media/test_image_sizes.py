"""A picture gets the size that its part asks for, or a smaller one if it would not fit."""

import logging
from dataclasses import replace

import pytest

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine.inputs import Admission
from tests.kit.families import VISION
from tests.kit.oracle import Oracle, assert_same
from tests.kit.rig import Rig, admit, chat, message, output, plan, replies
from tests.kit.tiny import WIDE, picture

PHOTO = picture(7, (176, 128))
# Settings under which PHOTO takes many rows, in each tiny family.
_TILES, _EDGE, _AREA = ({"size": {"longest_edge": n}} for n in (96, 160, 160**2))
_AREA["size"]["shortest_edge"] = 64
COSTLY = {"idefics3": _TILES, "smolvlm": _TILES, "llama4": {"max_patches": 16}}
COSTLY |= {"llava": _EDGE, "mistral3": _EDGE}


def rig_for(model, family, **changes):
    rig = Rig(model, image_settings=COSTLY.get(family, _AREA), **changes)
    rig.admission = Admission(Settings(model=str(model)), rig.blueprint)
    return rig


def within(rig, max_model_len):
    return Admission(rig.admission.settings, replace(rig.blueprint, max_model_len=max_model_len))


@pytest.mark.parametrize("family", VISION)
def test_a_picture_past_the_context_is_scaled_down_and_then_exact(model_of, family):
    rig = rig_for(model := model_of(family), family)
    whole = admit(rig.admission, PHOTO, max_tokens=4)
    just_enough = admit(within(rig, whole.num_prompt_tokens + 4), PHOTO, max_tokens=4)
    assert just_enough.token_ids == whole.token_ids

    rig.admission = within(rig, context := whole.num_prompt_tokens * 3 // 4)
    request = rig.add(PHOTO, max_tokens=4, ignore_eos=True)
    rig.run()
    assert context // 3 < len(request.token_ids) <= context
    assert (len(output(request)), request.images[0].is_scaled_down) == (4, True)
    oracle = Oracle(model, **request.images[0].settings)
    assert_same(rig.logits[-1], oracle.forward((PHOTO,), output(request)[:-1])[0][-1:])


def test_the_largest_picture_gives_way_and_seldom_changes_size_as_the_chat_grows(model_of):
    admission = within(rig_for(model_of("qwen3_vl"), "qwen3_vl"), 200)
    small, large = admit(admission, WIDE, " ", PHOTO).images
    assert (small.is_scaled_down, large.is_scaled_down) == (False, True)
    longer = [admit(admission, WIDE, " ", PHOTO, "?" * length) for length in range(1, 30)]
    assert len({request.images[1].digest for request in longer}) <= 3


def test_a_picture_past_the_encoder_cache_is_scaled_down_and_the_log_says_so(vision_model, caplog):
    usual = admit(plan(vision_model)[1], WIDE).images[0]
    blueprint, _ = plan(vision_model, image_cache_bytes=usual.num_bytes - 1)
    admission = Admission(Settings(model=str(vision_model)), blueprint)
    with caplog.at_level(logging.INFO, "eyrie.requests"):
        replies(
            [chat(WIDE)], vision_model, admission=admission, image_cache_bytes=usual.num_bytes - 1
        )
    assert " images=1 images_scaled_down=1 " in caplog.text


def asking_for(file, on_the_part=(), **beside_the_url):
    turn = message(file)
    turn["content"][0] |= dict(on_the_part)
    turn["content"][0]["image_url"] |= beside_the_url
    return [turn]


def test_max_pixels_and_min_pixels_are_honoured_within_the_servers_own_limit(model_of):
    admission = rig_for(model_of("qwen3_vl"), "qwen3_vl").admission

    def grid(*arguments, **fields):
        return admit(admission, messages=asking_for(*arguments, **fields)).images[0].grid

    square, speck = picture(0, (320, 320)), picture(0, (8, 8))
    assert grid(square, max_pixels=32**2) == grid(square, {"max_pixels": 32**2}) == (4, 4)
    assert grid(square) == grid(square, max_pixels=10**9) == (20, 20)
    assert (grid(speck), grid(speck, min_pixels=32**2)) == ((1, 1), (4, 4))
    with pytest.raises(RequestError, match="min_pixels is 1000000, but it may have at most 25600"):
        grid(speck, min_pixels=10**6)


@pytest.mark.parametrize("name", ["max_pixels", "min_pixels", "resized_width"])
def test_a_size_that_the_processor_lacks_is_refused_by_name(vision_model, name):
    with pytest.raises(RequestError, match=name) as refusal:
        admit(plan(vision_model)[1], messages=asking_for(WIDE, {name: 256}))
    assert refusal.value.param == "messages.0.content.0"
