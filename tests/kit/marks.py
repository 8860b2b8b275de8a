"""Marks for some of a test's cases."""

import pytest


def slow(*parameters):
    """A case that runs only with --slow."""
    return pytest.param(*parameters, marks=pytest.mark.slow)
