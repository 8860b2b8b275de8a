import shutil

import pytest

from tests.kit.adapters import Adapted


@pytest.fixture(scope="package")
def everywhere(vision_model, tmp_path_factory):
    """On every linear layer of the tiny Idefics3, with its tower and its connector."""
    return Adapted(vision_model, tmp_path_factory.mktemp("everywhere"))


@pytest.fixture(scope="package")
def in_decoder(vision_model, tmp_path_factory):
    folder, modules = tmp_path_factory.mktemp("in_decoder"), r".*text_model.*\.[qv]_proj"
    return Adapted(vision_model, folder, seed=1, r=2, target_modules=modules)


@pytest.fixture
def copy(everywhere, tmp_path):
    return shutil.copytree(everywhere.folder, tmp_path / "adapter")
