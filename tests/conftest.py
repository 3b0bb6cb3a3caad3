import numpy as np
import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILERY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["interpreter", "cpu"])
def target(request, monkeypatch):
    """Runs a test on each target: gives its name, and makes it the one that calls use."""
    monkeypatch.setenv("TILERY_TARGET", request.param)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
