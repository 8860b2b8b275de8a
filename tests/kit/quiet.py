"""An environment for a cluster's processes that shows whether they keep to themselves."""

import os
import site
from contextlib import contextmanager
from pathlib import Path

from eyrie.cluster.tempdirs import list_private_temp_dirs

_CHECKOUT = Path(__file__).parents[2]  # which need not be the one that is installed
# Python runs this in every process of the cluster. It stops an outside contact, and notes it.
NETWORK_GUARD = """
import sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(__file__ + ".contacts", "a") as contacts:
            print(event, host, sys.argv[0], file=contacts)
        raise OSError("outside contact")

sys.addaudithook(guard)
with open(__file__ + ".guarded", "a") as guarded:
    print(sys.orig_argv, file=guarded)
"""


@contextmanager
def guarded_environment(folder):
    """Afterwards, checks that no Python process contacted anybody."""
    guard = folder / "sitecustomize.py"
    guard.write_text(NETWORK_GUARD)
    yield {"PYTHONPATH": os.pathsep.join([str(folder), str(_CHECKOUT)])}
    assert Path(f"{guard}.guarded").exists()
    contacts = Path(f"{guard}.contacts")
    assert not contacts.exists(), contacts.read_text()


@contextmanager
def watched_environment(folder):
    """Afterwards, checks that the cluster contacted nobody and left no file behind."""
    home = folder / "home"
    home.mkdir()
    scratch = set(list_private_temp_dirs())
    with guarded_environment(folder) as environment:
        yield environment | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    guarded = (folder / "sitecustomize.py.guarded").read_text()
    assert "log_monitor.py" in guarded and "dashboard.py" not in guarded  # the second would probe
    assert [path for path in home.rglob("*") if "ray" in path.name] == []
    assert set(list_private_temp_dirs()) <= scratch
