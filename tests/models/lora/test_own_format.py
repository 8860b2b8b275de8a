"""An adapter is served with the template, tokens and image settings that it was trained with."""

import json
import shutil

import pytest
import transformers

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import SettingsError
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import ENCODER
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.lora.image_settings import find_own_image_settings
from tests.kit import tiny
from tests.kit.adapters import Adapted
from tests.kit.hub import use_cache
from tests.kit.marks import slow
from tests.kit.rig import Rig, admit
from tests.kit.tiny import WIDE
from tests.models.lora.test_files import plan_for

OWN_TEMPLATE = tiny.TEMPLATE.replace("a:", "b:")


def inputs_for(model, tuned=None, **flags):
    modules = [f"tuned={tuned}"] if tuned else []
    settings = Settings(model=str(model), lora_modules=modules, **flags)
    return InputProcessor(settings, PipelinePlan.build(settings))


def prompt_of(inputs, **fields):
    return inputs.prompts.tokenizer.decode(admit(inputs, "Hi", **fields).token_ids)


def test_each_model_has_its_own_template_unless_a_flag_sets_one(vision_model, everywhere, copy):
    (copy / "chat_template.jinja").write_text(OWN_TEMPLATE)
    beside = inputs_for(vision_model, copy)
    assert prompt_of(beside).endswith("a:") and prompt_of(beside, model="tuned").endswith("b:")
    first = inputs_for(copy, everywhere.folder)
    assert prompt_of(first).endswith("b:") and prompt_of(first, model="tuned").endswith("a:")
    flagged = inputs_for(vision_model, copy, chat_template=tiny.TEMPLATE.replace("a:", "c:"))
    assert prompt_of(flagged, model="tuned").endswith("c:")


def test_a_template_that_was_only_saved_again_is_shared(vision_model, copy):
    (copy / "chat_template.jinja").write_text(tiny.TEMPLATE + "\n")
    base, tuned = inputs_for(vision_model, copy).models.all
    assert tuned.prompts is base.prompts


def test_an_adapters_end_token_ends_only_its_own_replies_and_any_grammar(vision_model, copy):
    (copy / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<s>"}}))
    both, beside = {tiny.EOS, tiny.BOS}, inputs_for(vision_model, copy)
    assert admit(inputs_for(copy), "Hi").stop_token_ids == both
    assert admit(beside, "Hi", model="tuned").stop_token_ids == both
    assert admit(beside, "Hi").stop_token_ids == {tiny.EOS}
    assert admit(beside, "Hi", response_format={"type": "json_object"}).stop_token_ids == both


def test_an_adapter_sees_images_as_in_training_unless_a_flag_says_otherwise(
    vision_model, oracle, copy
):
    processor = transformers.AutoProcessor.from_pretrained(vision_model)
    processor.image_processor.do_image_splitting = processor.image_processor.do_resize = False
    processor.save_pretrained(copy)
    untiled = admit(
        inputs_for(vision_model, mm_processor_kwargs={"do_image_splitting": False}), WIDE
    ).token_ids
    tiled = oracle.inputs(WIDE).input_ids[0].tolist()
    assert len(untiled) < len(tiled)
    assert admit(inputs_for(copy), WIDE).token_ids == untiled
    flagged = inputs_for(copy, mm_processor_kwargs={"do_image_splitting": True})
    assert admit(flagged, WIDE).token_ids == tiled

    rig = Rig(vision_model, lora_modules=(f"tuned={copy}",))
    requests = [rig.add(WIDE, max_tokens=1, **named) for named in ({}, {"model": "tuned"})]
    rig.run()
    assert [request.token_ids[:-1] for request in requests] == [tiled, untiled]


def test_a_limit_on_pixels_is_the_same_under_its_old_name(model_of, tmp_path):
    base = Checkpoint.find(str(model_of("qwen2_5_vl")))
    own = base.read_json("processor_config.json")["image_processor"]
    least, most = (own["size"][f"{edge}_edge"] for edge in ("shortest", "longest"))

    def found(max_pixels):
        as_written = own | {"size": None, "min_pixels": least, "max_pixels": max_pixels}
        as_written |= {"image_processor_type": "Qwen2VLImageProcessorFast", "device": None}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(as_written))
        return find_own_image_settings(Checkpoint.find(str(tmp_path)), base)

    assert found(most) == {}
    assert found(most // 2) == {"size": {"shortest_edge": least, "longest_edge": most // 2}}


@pytest.mark.parametrize("takes_images", [False, slow(True)])
def test_an_adapter_with_its_own_tokens_is_served_only_as_the_model(
    vision_model, text_model, takes_images, tmp_path
):
    base = vision_model if takes_images else text_model
    Adapted(base, tmp_path, target_modules=["up_proj"])
    words = tiny.tokenizer()
    words.add_special_tokens({"pad_token": "[PAD]"})
    words.save_pretrained(tmp_path)
    assert plan_for(base, tmp_path).target.adapters[0].own_tokens == ()
    words.add_special_tokens({"eos_token": "<end>"})
    words.save_pretrained(tmp_path)
    inputs = inputs_for(tmp_path, tmp_path)
    assert inputs.prompts.encode_text("<end>") == [words.eos_token_id]
    assert admit(inputs, "Hi").stop_token_ids == {tiny.EOS, words.eos_token_id}
    assert inputs.prompts.chat_template == tiny.TEMPLATE
    with pytest.raises(SettingsError, match="in the token '<end>'; serve it as MODEL"):
        plan_for(base, tmp_path)


def test_an_encoders_node_gets_the_tokenizer_of_an_adapter_that_it_does_not_apply(
    in_decoder, hub, monkeypatch, tmp_path
):
    hub["team/tuned"] = folder = shutil.copytree(in_decoder.folder, tmp_path / "adapter")
    tiny.tokenizer([*tiny.SPECIAL_TOKENS, "<new>"]).save_pretrained(folder)
    plan = plan_for("team/tuned")
    use_cache(monkeypatch, tmp_path / "node")
    plan.fetch_here([ENCODER])
    assert plan.vision_model().processor.tokenizer.tokenize("<new>") == ["<new>"]
