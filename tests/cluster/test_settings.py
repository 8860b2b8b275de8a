import json
import re

import pytest

from eyrie.cluster.cores import describe_cores
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import ONE_TILE, Settings


def test_the_default_is_smolvlm_on_two_stages_with_one_tile():
    settings = Settings.parse({})
    assert settings.api_name == "HuggingFaceTB/SmolVLM-256M-Instruct"
    assert (settings.num_stages, settings.image_settings) == (2, ONE_TILE)


def test_a_named_model_keeps_its_own_image_settings():
    assert Settings.parse({"model": Settings().target_name}).image_settings == {}


def test_values_may_be_text_and_keys_spelt_as_flags():
    settings = Settings.parse(
        {
            "max-num-seqs": "3",
            "limit-mm-per-prompt": '{"image": 2}',
            "speculative-config": '{"method": "eagle", "model": "m", "num_speculative_tokens": 5}',
        }
    )
    assert (settings.max_num_seqs, settings.limit_mm_per_prompt.image) == (3, 2)
    assert (settings.drafter_name, settings.draft_length) == ("m", 5)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"max_num_seq": 1}, "max_num_seq: not a known name; did you mean 'max_num_seqs'"),
        ({"chat-templte": "x"}, "did you mean 'chat_template'"),
        ({"Model": "m"}, "did you mean 'model'"),
        ({"colour": 1}, "colour: not a known name$"),
        ({"limit-mm-per-prompt": '{"images": 1}'}, r"prompt\.images: .*did you mean 'image'"),
        ({"speculative_config": {"metod": "eagle"}}, "did you mean 'method'"),
        ({"override_generation_config": {"top-p": 1}}, "did you mean 'top_p'"),
        ({"autoscaling_config": {"max_replicas": "many"}}, "max_replicas is 'many', but must"),
        ({"autoscaling_config": {"max_replicas": [4]}}, r"max_replicas is \[4\], but must"),
        ({"autoscaling_config": '{"max_replicas": 1e999}'}, "max_replicas is inf, but must"),
        ({"autoscaling_config": {"max_replicas": "0"}}, "max_replicas is '0', but must"),
        ({"image_links": True}, "image_links: .*'off', 'public' or 'all'"),
        ({"chat_template": "absent.jinja"}, "cannot read 'absent.jinja': No such file"),
        ({"chat_template": "~nobody-at-all/t"}, "chat_template: cannot read"),
        ({"chat_template": "x" * 5000}, "chat_template: cannot read 'x{300}':"),
        ({"chat_template": 3}, "chat_template: .*string"),
        ({"port": 70000}, "port: .* 65535"),
        ({"pipeline_parallel_size": 0}, "pipeline_parallel_size: .* greater than 0"),
        ({"mm_processor_kwargs": "{size"}, "mm_processor_kwargs: this is not JSON"),
        ({"stage_layers": "3,0"}, "stage_layers.*greater than 0"),
        ({"stage_layers": "3;4"}, "stage_layers.*integer"),
        ({"stage_layers": 30, "pipeline_parallel_size": 2}, "is 2, but stage_layers names 1"),
        ({"stage_cores": "0-3|3"}, "stage_cores.*core 3 is given to two stages"),
        ({"stage_cores": "0|"}, "stage_cores.*'' is not a core"),
        ({"stage_cores": "3-1"}, "'3-1' is not a core"),
        ({"stage_cores": "0-999999999"}, "'0-999999999' is not a core"),
        ({"stage_cores": [[], [1]]}, "'' is not a core"),
        ({"stage_cores": []}, "stage_cores.*at least 1"),
        ({"stage_cores": 0, "pipeline_parallel_size": 2}, "is 2, but stage_cores names 1"),
        ({"stage_cores": "0|1", "stage_layers": 30}, "names 1 stages, but stage_cores names 2"),
        ({"api_key": ""}, "api_key"),
        ({"drafter": "a", "speculative_config": {"model": "b"}}, "drafter is a, but .* has b"),
    ],
)
def test_a_bad_setting_is_named(values, cause):
    with pytest.raises(StartupError, match=cause):
        Settings.parse(values)


@pytest.mark.parametrize("written", ["0-2,5|3", "5, 0-2 | 3", ["0-2,5", 3], [[0, 1, 2, 5], [3]]])
def test_stage_cores_also_set_the_number_of_stages(written):
    settings = Settings.parse({"model": "m", "stage-cores": written})
    assert (settings.stage_cores, settings.num_stages) == ([{0, 1, 2, 5}, {3}], 2)
    assert describe_cores(settings.stage_cores[0]) == "0-2,5"


def test_the_api_key_is_not_shown():
    assert "hunter2" not in repr(Settings.parse({"api_key": "hunter2"}))


@pytest.mark.parametrize("written", ["19,11", " 19, 11", "[19, 11]", [19, 11]])
def test_stage_layers_also_set_the_number_of_stages(written):
    settings = Settings.parse({"model": "m", "stage-layers": written})
    assert (settings.stage_layers, settings.num_stages) == ([19, 11], 2)


TEMPLATE = "{% for m in messages %}\n{{ m.content }} é\n{% endfor %}\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEMPLATE.encode(),
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        TEMPLATE.encode("utf-16"),
        json.dumps({"chat_template": TEMPLATE}).encode(),
    ],
    ids=["clean", "notepad", "powershell", "json"],
)
def test_a_chat_template_is_held_as_text_and_needs_its_file_no_more(tmp_path, saved):
    (path := tmp_path / "template").write_bytes(saved)
    settings = Settings.parse({"chat-template": str(path)})
    assert settings == Settings.parse({"chat-template": path})
    path.unlink()
    assert settings.chat_template == TEMPLATE
    assert Settings.parse(settings.model_dump(exclude_unset=True)) == settings


@pytest.mark.parametrize("saved", [b"", b"notes", b'{"chat_template": [1]}', b"\x89PNG"])
def test_a_file_that_is_no_template_is_refused(tmp_path, saved):
    (path := tmp_path / "template").write_bytes(saved)
    with pytest.raises(StartupError, match=f"chat_template: .*{re.escape(str(path))}"):
        Settings.parse({"chat_template": path})
