"""The Python client, over a stand-in for its handle."""

from unittest.mock import MagicMock

import pytest
import ray

import eyrie


def test_a_client_that_outlives_ray_makes_no_call_that_would_start_another(monkeypatch):
    handle = MagicMock()
    remote = handle.options.return_value.remote
    remote.return_value.__iter__.return_value = ["one", "two"]
    client = eyrie.Client(handle)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    stream = client.stream("Hi")
    assert next(stream) == "one"

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    stream.close()
    with pytest.raises(eyrie.EyrieError, match="connect again"):
        client.chat("Hi")
    assert (remote.call_count, remote.return_value.cancel.call_count) == (1, 0)
