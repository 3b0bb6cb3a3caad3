import pytest


@pytest.fixture(scope="session")
def graph_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("inductor")


@pytest.fixture
def compile_whole(graph_cache, monkeypatch):
    """`torch.compile` with dynamic sizes, for which a graph break or a second graph is an error."""
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(graph_cache))
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield lambda function, backend="aot_eager": torch.compile(
            function, fullgraph=True, dynamic=True, backend=backend
        )
