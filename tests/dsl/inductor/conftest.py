import logging

import pytest


@pytest.fixture
def compiled(tmp_path, monkeypatch, caplog):
    """`torch.compile` with this back end. A fallback that the test has not cleared is an error."""
    torch = pytest.importorskip("torch")
    from tilery.inductor import compile_graph

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "tilery")
    torch.compiler.reset()
    torch.manual_seed(0)

    def compile(function, **keywords):
        # So that no test depends on a timing.
        usual = {"fullgraph": True, "options": {"products": "pytorch"}}
        return torch.compile(function, backend=compile_graph, **usual | keywords)

    yield compile
    ours = [record for record in caplog.get_records("call") if record.name == "tilery"]
    assert not [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that Tilery launches."""
    from tilery import CompiledKernel

    names = []
    monkeypatch.setattr(
        CompiledKernel, "launch_enter_hook", lambda x: names.append(x.get()["name"])
    )
    return names


@pytest.fixture(params=["tilery", "pytorch"])
def raced(request, compiled, monkeypatch):
    """Compiles with the races fixed. Also gives a test of what was launched."""
    from tilery.inductor import contests

    monkeypatch.setattr(contests.Contest, "_wins", lambda *_: request.param == "tilery")
    kinds = {"product", "batched_product", "convolution", "depthwise", "winograd", "pack"}
    allowed = kinds if request.param == "tilery" else {"epilogue"}
    return lambda function, **keywords: compiled(function, options={}, **keywords), allowed
