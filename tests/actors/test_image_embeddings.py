"""Image embeddings on their way from the encoder's cache to the stages and the drafter."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from eyrie.models.families.idefics3 import Idefics3
from tests.kit import tiny
from tests.kit.oracle import assert_same
from tests.kit.rig import Rig, make_plan, message, output
from tests.kit.tiny import OTHER_WIDE, TALL, WIDE, to_file

ONE_IMAGE = 12 * tiny.WIDTH * 4  # bytes


def with_family(model, family):
    return replace(make_plan(model)[0].target, vision=family)


@pytest.mark.parametrize("fate", ["aborted", "preempted"])
def test_a_request_is_unchanged_when_another_with_its_image_stops_in_mid_prefill(
    vision_model, drafter, oracle, fate
):
    limits = {"encoder_cache_bytes": ONE_IMAGE, "max_num_batched_tokens": 6}
    rig = Rig(vision_model, drafter, num_pages=40 if fate == "preempted" else 99, **limits)
    parts, long = (WIDE, "?"), ("Before", WIDE, "x" * 75)
    kept, other = rig.add(*parts, max_tokens=60), rig.add(*long, max_tokens=4)
    if fate == "aborted":
        while other.num_scheduled <= other.images[0].positions[0]:
            rig.step()
        assert other.pinned
        rig.scheduler.finish(other)
    else:
        while not rig.stats.preemptions:
            assert rig.step()
        assert other.num_output_tokens == 0
    rig.run()
    oracle.assert_greedy(parts, 60, output(kept))
    if fate == "preempted":
        oracle.assert_greedy(long, 4, output(other))


def test_the_prefix_cache_tells_images_of_one_size_apart(vision_model, drafter, oracle):
    rig, a, b = Rig(vision_model, drafter), WIDE, OTHER_WIDE
    prompts = [(*images, "What?") for images in ([a], [b], [a], [a, b], [b, a])]
    answers = [rig.answer(*parts) for parts in prompts]
    for parts, answer in zip(prompts, answers, strict=True):
        oracle.assert_greedy(parts, 12, answer)
    assert len(set(map(tuple, answers))) == 4
    assert rig.stats.encoder_cache_misses == 2


def test_images_across_turns_give_transformers_logits(vision_model, oracle):
    rig = Rig(vision_model)
    turns = [message(WIDE, "One"), message("Yes", role="assistant"), message("Two", TALL, WIDE)]
    rig.answer(messages=turns, max_tokens=1)
    between = "One<end_of_utterance>a:Yes<end_of_utterance>u:Two"
    assert_same(rig.logits[0], oracle.forward((WIDE, between, TALL, WIDE))[0][-1:])


def palette_image(palette, **options):
    image = Image.frombytes("P", (8, 8), bytes([0, 1] * 32))
    image.putpalette(palette)
    return to_file(image, **options)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def test_files_with_the_same_raw_pixels_are_different_images(vision_model):
    raw, colours = bytes(range(225)) * 20, [255, 0, 0, 0, 0, 255]
    files = [
        to_file(Image.frombytes("L", (30, 150), raw)),
        to_file(Image.frombytes("L", (150, 30), raw)),
        palette_image(colours),
        palette_image(colours[::-1][:3] * 2),
        palette_image(colours, transparency=0),
        palette_image(colours, **turned(3)),
    ]
    rig = Rig(vision_model)
    for file in files:
        rig.answer(file, max_tokens=1)
    assert (rig.stats.encoder_cache_misses, rig.stats.encoder_cache_hits) == (len(files), 0)
    assert len({tuple(logits[0].tolist()) for logits in rig.logits}) == len(files)

    rig.answer("A resend", files[2], max_tokens=1)
    assert (rig.stats.encoder_cache_misses, rig.stats.encoder_cache_hits) == (len(files), 1)


def test_a_wrong_embedding_count_fails_that_request_alone(vision_model, oracle):
    class DropsARow(Idefics3):
        def encode(self, inputs):
            is_tall = "<row_2_col_1>" in self.processor.decode(inputs.input_ids[0])
            return super().encode(inputs)[is_tall:]

    rig = Rig(vision_model, target=with_family(vision_model, DropsARow))
    bad, good = rig.add(TALL), rig.add(WIDE)
    rig.run()
    (failure,) = (each for each in rig.outputs if each.failure)
    assert failure.request_id == bad.id
    assert "gave [11, 32] embeddings, not [12, 32]" in str(failure.failure.as_error())
    oracle.assert_greedy((WIDE,), 12, output(good))


@pytest.mark.parametrize("cuts", [[], [1], [2], [1, 2, 3]])
def test_extra_rows_reach_the_stage_that_holds_their_layer(vision_model, oracle, cuts):
    class Stacked(Idefics3):
        embedding_size = 3 * tiny.WIDTH

        def after_full_embeddings(self, embeddings):
            return torch.cat([embeddings, embeddings.flip(0), -embeddings], -1)

        def after_active_embeddings(self, embeddings):
            embeddings, first, second = embeddings.chunk(3, -1)
            return embeddings, {0: first, 2: second}

    is_image = oracle.inputs(WIDE, "?").input_ids[0] == tiny.IMAGE
    embeddings = oracle.forward((WIDE, "?"))[1][0][is_image]
    layers = oracle.model.model.text_model.layers
    hooks = [
        layers[number].register_forward_hook(
            lambda _, __, hidden, extra=extra: hidden.index_add(1, is_image.nonzero()[:, 0], extra)
        )
        for number, extra in [(0, embeddings.flip(0)[None]), (2, -embeddings[None])]
    ]
    expected, _ = oracle.forward((WIDE, "?"))
    for hook in hooks:
        hook.remove()

    target = with_family(vision_model, Stacked)
    rig = Rig(vision_model, cuts=cuts, target=target, max_num_batched_tokens=5)
    rig.answer(WIDE, "?", max_tokens=1)
    assert_same(rig.logits[0], expected[-1:])
