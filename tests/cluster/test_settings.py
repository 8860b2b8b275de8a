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
        ({"max_num_seq": 1}, "max_num_seq: not a known name"),
        ({"port": 70000}, "port: .* 65535"),
        ({"pipeline_parallel_size": 0}, "pipeline_parallel_size: .* greater than 0"),
        ({"mm_processor_kwargs": "{size"}, "mm_processor_kwargs: Expecting property name"),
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
