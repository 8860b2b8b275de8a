import gc
import math
import os
from functools import cache

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

pytest.register_assert_rewrite("tests.kit")

from eyrie.deploy.structured import matcher  # noqa: E402
from eyrie.models import kv_layout  # noqa: E402
from tests.kit import tiny  # noqa: E402
from tests.kit.families import SLOW_FAMILIES, WRITERS  # noqa: E402
from tests.kit.hub import Hub, use_cache  # noqa: E402
from tests.kit.oracle import oracle_for  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("family") in SLOW_FAMILIES:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no CUDA GPU"))
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    """Else every full collection would walk through all of torch and transformers."""
    gc.freeze()


@pytest.fixture(autouse=True)
def one_thread_for_tiny_models(request):
    threads = torch.get_num_threads()
    if not request.node.get_closest_marker("real"):
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_hurry_for_grammars(monkeypatch):
    """Else how many drafts a grammar keeps would hang on the machine's speed."""
    monkeypatch.setattr(matcher, "_WALK_S", math.inf)


@pytest.fixture(autouse=True)
def always_group_layers_by_attention_range(monkeypatch):
    """A tiny model has so few layers that it would otherwise get one page table for them all."""
    monkeypatch.setattr(kv_layout, "_MAX_OVERHEAD", math.inf)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """Maps hub names to folders. The cache starts empty."""
    with Hub().serving() as hub:
        hub.use_in_this_process(monkeypatch)
        use_cache(monkeypatch, tmp_path_factory.mktemp("cache"))
        yield hub


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return tiny.write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    return tiny.write_drafter(tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="session")
def oracle(vision_model):
    return oracle_for(vision_model)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The tiny checkpoint of a `model_type`, written when it is first asked for."""
    return cache(lambda model_type: WRITERS[model_type](tmp_path_factory.mktemp(model_type)))
