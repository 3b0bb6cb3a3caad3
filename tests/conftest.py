import numpy as np
import pytest


@pytest.fixture(params=["interpreter", "cpu"])
def target(request, monkeypatch):
    """Runs a test on each target: gives its name, and makes it the one that calls use."""
    monkeypatch.setenv("TILERY_TARGET", request.param)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
