import pytest

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine.inputs import InputProcessor
from tests.kit import tiny
from tests.kit.rig import admit

PHOTO = tiny.image(0, (128, 32))
SERVER = {"gemma4": {"max_soft_tokens": 140}}


@pytest.mark.parametrize(
    ("family", "cheaper", "dearer"),
    [
        ("qwen3_vl", {"max_pixels": 256, "fps": 2}, {"min_pixels": 2**30}),
        ("qwen3_vl", {"size": {"longest_edge": 256}}, {"size": {"shortest_edge": 2**30}}),
        ("llama4", {"images_kwargs": {"max_patches": 1}}, {"max_patches": 10**6}),
        ("inkling_mm_model", {"longest_edge": 8}, {"size": {"longest_edge": 2}}),
        ("gemma4", {"max_soft_tokens": 70}, {"max_soft_tokens": 280}),
    ],
)
def test_a_request_can_make_its_images_cheaper_but_not_dearer(model_of, family, cheaper, dearer):
    settings = Settings(model=str(model_of(family)), mm_processor_kwargs=SERVER.get(family, {}))
    inputs = InputProcessor(settings, PipelinePlan.build(settings))
    usual, own = (
        admit(inputs, PHOTO, mm_processor_kwargs=each).images[0] for each in ({}, cheaper)
    )
    assert len(own.positions) < len(usual.positions)
    assert own.digest != usual.digest
    with pytest.raises(RequestError, match=r"^mm_processor_kwargs: "):
        admit(inputs, PHOTO, mm_processor_kwargs=dearer)
