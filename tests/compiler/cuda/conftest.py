import pytest

from support.gpu import GPUS, capability


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    """Runs a test on each GPU: gives its name, and makes it the target that calls use."""
    monkeypatch.setenv("TILERY_TARGET", request.param)
    return request.param


@pytest.fixture
def hopper(monkeypatch):
    """The last of the GPUs, for tests of what sm_90 added."""
    monkeypatch.setenv("TILERY_TARGET", GPUS[-1])
    if GPUS[-1] == "cuda" and capability("cuda") != 90:
        pytest.skip("this takes a GPU of the generation sm_90")
