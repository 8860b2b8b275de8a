import stat
import subprocess
import sys

import pytest

from eyrie.cluster import tempdirs
from eyrie.cluster.tempdirs import PrivateTempDir

OWNER = """
import sys
from eyrie.cluster import tempdirs
tempdirs._default_parent = lambda: tempdirs.Path(sys.argv[1])
with tempdirs.PrivateTempDir() as folder:
    (folder / "log").touch()
    print(folder.name, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(tempdirs, "_default_parent", lambda: tmp_path)


def test_a_folder_is_private_and_goes_with_its_block():
    with PrivateTempDir() as folder:
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists()


def test_a_new_folder_removes_only_those_of_killed_processes(tmp_path):
    (namesake := tmp_path / "eyrie-notes").mkdir()
    command, pipe = [sys.executable, "-c", OWNER, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as owner:
        theirs = tmp_path / owner.stdout.readline().strip()
        PrivateTempDir().remove()
        assert (theirs / "log").exists()
        owner.kill()
    PrivateTempDir().remove()
    assert list(tmp_path.iterdir()) == [namesake]
