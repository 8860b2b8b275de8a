import pytest

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import ONE_TILE, Settings
from eyrie.cluster.topology import split_layers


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
        ({"api_key": ""}, "api_key"),
        ({"drafter": "a", "speculative_config": {"model": "b"}}, "drafter is a, but .* has b"),
    ],
)
def test_a_bad_setting_is_named(values, cause):
    with pytest.raises(StartupError, match=cause):
        Settings.parse(values)


def test_the_api_key_is_not_shown():
    assert "hunter2" not in repr(Settings.parse({"api_key": "hunter2"}))


@pytest.mark.parametrize("num_stages", range(1, 31))
def test_stages_cover_every_layer_once_and_evenly(num_stages):
    stages = split_layers(30, num_stages)
    assert [layer for stage in stages for layer in stage] == list(range(30))
    assert len(stages) == num_stages
    assert max(map(len, stages)) - min(map(len, stages)) <= 1
