"""How the back end is found, what it needs, and what it does with what it cannot compile."""

import os
import sys
import tomllib
from pathlib import Path

import pytest

import tilery
from support.processes import in_a_new_process

torch = pytest.importorskip("torch")


def compiles_with_nothing_else(cache_hits):
    sys.modules["triton"] = None
    x = torch.randn(4, 50, requires_grad=True)

    def function(x):
        return (x * 2).softmax(1).square().sum()

    loss = torch.compile(function, backend="tilery")(x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(function(x), x))
    counters = torch._dynamo.utils.counters
    assert counters["aot_autograd"]["autograd_cache_hit"] == cache_hits
    assert sys.modules["tilery.inductor.kernels"].load_kernel.cache_info().currsize >= 2


def test_by_name_without_triton_or_a_compiler_and_from_the_cache(tmp_path, monkeypatch):
    # The entry point comes from the project's file, so that no new installation is needed.
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    entry = project["entry-points"]["torch_dynamo_backends"]["tilery"]
    (folder := tmp_path / "entry-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: entry\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntilery = {entry}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    settings = {"PATH": "", "CXX": "absent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    for cache_hits in (0, 1):
        assert in_a_new_process(compiles_with_nothing_else, cache_hits, **settings) == 0


def test_other_compiles_are_left_alone(compiled):
    from torch._inductor.choices import InductorChoices
    from torch._inductor.codegen.common import get_scheduling_for_device
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.virtualized import V

    compiled(torch.sin)(torch.randn(50))
    assert type(get_scheduling_for_device("cpu")(None)) is CppScheduling
    assert V.choices.reduction_split_factor is InductorChoices.reduction_split_factor


def test_a_kernel_that_is_refused_leaves_its_ops_to_pytorch(
    compiled, launched, caplog, monkeypatch
):
    monkeypatch.delattr("tilery.inductor.helpers.prod")

    def function(x, y):
        return x.prod(1), y.sin()

    arguments = torch.randn(7, 20), torch.randn(5)
    torch.testing.assert_close(compiled(function)(*arguments), function(*arguments))
    assert launched == ["fused"]
    assert "left to PyTorch: aten.prod.dim_int, because of" in caplog.text
    caplog.clear()


def test_a_backward_graph_that_fails_runs_pytorchs_ops(compiled, launched, caplog, monkeypatch):
    x = torch.randn(7, 20, requires_grad=True)
    loss = compiled(lambda x: x.sin().sum())(x)
    monkeypatch.setattr("tilery.inductor.blocks.pointwise", lambda *_: 1 / 0)
    launched.clear()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], x.cos())
    assert not launched and "every op, because of division by zero" in caplog.text
    caplog.clear()


def test_a_graph_that_inductor_cannot_lower_runs_eagerly(compiled, caplog):
    x = torch.randn(5)
    options = {"post_grad_custom_pre_pass": lambda graph: 1 / 0}
    torch.testing.assert_close(compiled(torch.sin, options=options)(x), x.sin())
    assert "runs in eager PyTorch" in caplog.text
    caplog.clear()


def test_an_untested_release_is_refused(compiled, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.130.0")
    with pytest.raises(RuntimeError, match=r"not been tested with PyTorch 2\.130\.0"):
        compiled(torch.sin)(torch.ones(3))


@pytest.mark.parametrize("options", [{"products": "mkl"}, {"cpp_wrapper": True}])
def test_bad_options_are_refused(options, compiled):
    with pytest.raises(RuntimeError, match=f"`{next(iter(options))}`") as caught:
        compiled(torch.sin, options=options)(torch.ones(3))
    assert isinstance(caught.value.inner_exception, tilery.CallError)
