"""The one checker that every family must pass against transformers."""

import pytest
import torch

from eyrie.models.device import DeviceConfig
from eyrie.models.target import FAMILIES
from tests.kit import tiny
from tests.kit.families import VISION, WRITERS
from tests.kit.marks import slow
from tests.kit.oracle import PlainEagle3, assert_same, oracle_for
from tests.kit.rig import Rig, Scripted, output
from tests.kit.tiny import OTHER_WIDE, TALL, WIDE

# One to three stages. Those that begin at layers 1 and 2 come between the deepstack additions.
CUTS = [[], [1], [2, 5]]
AUX_LAYERS = (2, 4, 5)  # the first lies among those additions too
TEXT_PROMPTS = [("Hello there",), ("Once upon a time, far away",), ("Hi",)]
IMAGE_PROMPTS = [("Hello there",), ("A", WIDE, TALL, "?"), (OTHER_WIDE, "What?")]


@pytest.fixture(params=WRITERS)
def family(request):
    return request.param


@pytest.fixture
def model(model_of, family):
    return model_of(family)


@pytest.fixture
def prompts(family):
    """The longest is the second. In a vision family it has two images, a wide and a tall one."""
    return IMAGE_PROMPTS if family in VISION else TEXT_PROMPTS


def test_every_family_is_checked():
    assert set(WRITERS) >= set(FAMILIES)


def test_prompts_are_the_processors(model, prompts):
    rig, oracle = Rig(model), oracle_for(model)
    for parts in prompts:
        assert rig.add(*parts).token_ids == oracle.inputs(*parts).input_ids[0].tolist()
        assert len(set(oracle.greedy(parts, 16)[0])) >= 6, "too dull a text to show a fault"


@pytest.mark.parametrize("cuts", [*map(slow, CUTS[:-1]), CUTS[-1]], ids=str)
def test_logits_and_aux_hidden_states_while_prefilling_and_decoding(model, prompts, cuts):
    rig = Rig(model, Scripted([]), cuts, enable_prefix_caching=False)
    for parts in prompts:
        rig.logits.clear()
        rig.blocks.clear()
        answer = rig.answer(*parts, ignore_eos=True)
        logits, hidden_states = oracle_for(model).forward(parts, answer[:-1])
        assert_same(torch.cat(rig.logits), logits[-len(answer) :])
        assert_same(
            rig.valid_aux_hidden_states(),
            torch.cat([hidden_states[layer] for layer in AUX_LAYERS], -1),
        )


@pytest.mark.parametrize("sizes", [(1, 5, 12), slow(None)], ids=str)
def test_any_chunk_size_gives_the_same_logits_aux_hidden_states_and_draft_logits(
    model, prompts, drafter, sizes
):
    """Chunks end before, at both ends of, inside and after each image. None tries every size."""
    oracle, parts = oracle_for(model), prompts[1]
    tokens = oracle.inputs(*parts).input_ids[0].tolist() + oracle.greedy(parts, 1)[0]
    logits, hidden_states = oracle.forward(parts)
    draft_logits = PlainEagle3(drafter, oracle).draft(hidden_states, tokens, 3)
    for size in sizes or range(1, len(tokens)):
        rig = Rig(model, drafter, CUTS[size % 3], max_num_batched_tokens=size, num_devices=2)
        rig.add(*parts)
        while not rig.logits:
            rig.step()
        assert_same(rig.logits[0], logits[-1:])
        assert_same(
            rig.valid_aux_hidden_states(),
            torch.cat([hidden_states[layer] for layer in AUX_LAYERS], -1),
        )
        assert_same(torch.cat(rig.draft_logits), draft_logits)


@pytest.mark.parametrize("cuts", [*map(slow, CUTS[:-1]), CUTS[-1]], ids=str)
def test_greedy_text_with_a_text_only_drafter_cold_and_cached(model, prompts, drafter, cuts):
    rig = Rig(model, drafter, cuts)
    most_computed = 7 if rig.scheduler.config.num_states else 4  # a state may be a page earlier
    for is_cached in False, True:
        for parts in prompts:
            request = rig.add(*parts, max_tokens=16)
            rig.run()
            oracle_for(model).assert_greedy(parts, 16, output(request))
            assert (
                request.num_prompt_tokens - request.num_cached_tokens <= most_computed
            ) == is_cached
    assert rig.stats.draft_tokens > 0


def test_accepted_and_rejected_drafts_leave_the_targets_logits(model, prompts):
    oracle, parts = oracle_for(model), prompts[1]
    prompt, answer = oracle.inputs(*parts).input_ids[0].tolist(), oracle.greedy(parts, 16)[0]
    rig = Rig(model, Scripted(prompt + answer, wrong_at=2), [3])
    assert rig.answer(*parts, max_tokens=16) == answer
    assert rig.stats.decode_steps == 5
    verified = torch.cat([logits[:3] for logits in rig.logits])
    assert_same(verified, oracle.forward(parts, answer[:-1])[0][-16:])


def test_a_mixed_batch_gives_each_request_its_own_text(model, prompts, drafter):
    rig = Rig(model, drafter, [2], max_num_batched_tokens=13, num_devices=2)
    requests = [rig.add(*parts, max_tokens=16) for parts in prompts * 2]
    rig.run()
    prefills_while_verifying = (
        0 in block.num_proposals and 3 in block.num_proposals for block in rig.blocks
    )
    assert any(prefills_while_verifying)
    for parts, request in zip(prompts * 2, requests, strict=True):
        oracle_for(model).assert_greedy(parts, 16, output(request))


@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("number", [slow(0), 1])
def test_a_prefix_hit_that_ends_inside_an_image(model, prompts, drafter, number):
    oracle, parts = oracle_for(model), prompts[1]
    rig = Rig(model, drafter, [1, 2], max_num_batched_tokens=4)
    # A recurrent state is stored where a prompt has left an earlier one's pages.
    for _ in range(2 if rig.scheduler.config.num_states else 1):
        first = rig.add(*parts)
        positions = first.images[number].positions
        while first.num_scheduled < positions[2]:
            rig.step()
        rig.scheduler.finish(first)
    rig.blocks.clear()
    second = rig.add(*parts, max_tokens=16)
    rig.run()

    assert positions[0] < second.num_cached_tokens <= positions[-1]
    assert rig.stats.encoder_cache_misses == 2
    oracle.assert_greedy(parts, 16, output(second))
    logits, hidden_states = oracle.forward(parts, output(second)[:-1])
    assert_same(rig.logits[0], logits[-16:-15])
    aux_hidden_states = torch.cat([hidden_states[layer] for layer in AUX_LAYERS], -1)
    assert_same(rig.valid_aux_hidden_states(), aux_hidden_states[second.num_cached_tokens :])


@pytest.mark.parametrize("family", VISION)
def test_a_tiny_or_thin_image(model):
    rig = Rig(model, enable_prefix_caching=False)
    for size in (1, 1), (3, 3), (36, 1), (2, 70):
        parts = (tiny.image(0, size), WIDE)
        rig.answer(*parts, max_tokens=1)
        assert_same(rig.logits.pop(), oracle_for(model).forward(parts)[0][-1:])


@pytest.mark.parametrize("family", VISION)
def test_typed_image_tokens_stay_text(model):
    rig = Rig(model, num_pages=512)
    typed = oracle_for(model).processor.decode(rig.add(WIDE).token_ids)
    plain, request = rig.add("", WIDE), rig.add(typed, WIDE)
    assert request.num_prompt_tokens == plain.num_prompt_tokens + len(typed)
    assert request.images[0].positions == [at + len(typed) for at in plain.images[0].positions]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_worker_computes_in_its_configured_dtype(model, prompts, drafter, dtype):
    rig = Rig(model, drafter, [4], device_config=DeviceConfig.on_cpu(dtype))
    rig.answer(*prompts[1], max_tokens=3)
    computed = [rig.logits[0], rig.blocks[0].aux_hidden_states, rig.draft_logits[0]]
    assert {tensor.dtype for tensor in computed} == {getattr(torch, dtype)}
    expected = oracle_for(model).forward(prompts[1])[0][-1:]
    is_token = expected.isfinite()
    assert torch.cosine_similarity(rig.logits[0].float()[is_token], expected[is_token], 0) > 0.99


@pytest.mark.parametrize("family", ["mistral", "ministral", "llama4_text", "inkling_text"])
def test_pages_that_a_window_has_passed_are_used_again(model):
    """The cache is too small to hold the request in every layer."""
    parts, length = ("A long question. " * 2,), 40
    limits = {"max_num_batched_tokens": 4, "enable_prefix_caching": False}
    probe = Rig(model, **limits)
    num_tokens = probe.add(*parts).num_prompt_tokens + length
    rig = Rig(model, num_pages=probe.scheduler.config.pages_needed(num_tokens), **limits)
    assert rig.scheduler.config.capacity_tokens < 0.75 * num_tokens
    completion = rig.answer(*parts, max_tokens=length, ignore_eos=True)
    assert_same(
        torch.cat(rig.logits), oracle_for(model).forward(parts, completion[:-1])[0][-length:]
    )
