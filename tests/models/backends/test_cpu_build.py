"""The C kernels are built where they can be. Elsewhere torch stands in, and Eyrie says why."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch

from eyrie.models.backends.cpu import abi, build
from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from tests.models.backends.test_cpu import forget_the_library


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget_the_library()
    yield
    forget_the_library()


@pytest.fixture(scope="module")
def built_once():
    """Module scope, so that this is the user's own cache."""
    return build.build(build.processor_flags())


@pytest.fixture
def library(built_once, tmp_path):
    """A copy in this test's cache, which saves a compilation."""
    (tmp_path / "eyrie").mkdir()
    shutil.copy(built_once.with_suffix(".sum"), tmp_path / "eyrie")
    return Path(shutil.copy(built_once, tmp_path / "eyrie"))


def cpu_backend(dtype="auto"):
    return select_backend(DeviceConfig.on_cpu(dtype))


def assert_torch_stands_in(reason):
    assert reason in cpu_backend().describe()
    assert type(cpu_backend()) is ReferenceBackend


@pytest.mark.slow
def test_they_are_built_once_and_need_no_compiler_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert abi.obstacle() is None
    forget_the_library()
    monkeypatch.setattr(sys, "executable", "/bin/false")
    assert cpu_backend().describe().startswith("C kernels")
    assert cpu_backend("float32").describe() == "float32 in plain torch"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [["--target=x86_64-linux-gnu", "-mcpu=x86_64_v4"], ["--target=aarch64-linux-gnu"]]
)
def test_they_compile_for_other_processors_without_a_warning(flags):
    assert build.build([*flags, "-Werror"]).stat().st_size


def test_an_old_processor(monkeypatch):
    monkeypatch.setattr(build.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert_torch_stands_in("neither AVX2 nor NEON")


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "eyrie").touch()
    assert_torch_stands_in("set XDG_CACHE_HOME")


def test_a_user_without_a_home(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert_torch_stands_in("set XDG_CACHE_HOME")


@pytest.mark.slow
def test_a_damaged_library_is_built_again(library):
    size = library.stat().st_size
    os.truncate(library, 4096)
    assert abi.obstacle() is None
    assert library.stat().st_size == size


def test_loading_weights_starts_no_thread(monkeypatch, library):
    """The encoding thread must start the encoder's pool, which then has its lower priority."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert abi.obstacle() is None
    before = psutil.Process().num_threads()
    linear = cpu_backend().make_linear(torch.ones(3, 2).half(), None)
    assert psutil.Process().num_threads() == before
    linear(torch.ones(1, 2))
    assert psutil.Process().num_threads() == before + 2


def test_a_compiler_that_fails(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    assert_torch_stands_in("did not compile")
