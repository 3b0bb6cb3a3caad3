import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from functools import reduce

import numpy as np
import pytest

import tilery
import tilery.compat
import tilery.language as tl
from tilery.compat import finder
from tilery.compat.aliases import FACADES, MODULES, TRITON_VERSION


@pytest.fixture
def triton():
    tilery.compat.install()
    yield importlib.import_module("triton")
    tilery.compat.uninstall()


def test_every_alias_is_reached_by_import_and_by_attribute(triton):
    for module, names in FACADES.items():
        imported = importlib.import_module(module)
        for name in names:
            assert getattr(imported, name) is not None
    for module, ours in MODULES.items():
        by_attribute = reduce(getattr, module.split(".")[1:], triton)
        assert by_attribute is importlib.import_module(module) is importlib.import_module(ours)


def test_names_are_ours_and_not_copies(triton):
    from triton.language.extra.libdevice import tanh
    from triton.language.math import tanh as older_tanh
    from triton.runtime.jit import JITFunction

    assert JITFunction is triton.JITFunction is tilery.JITFunction
    assert tanh is older_tanh is tilery.language.extra.libdevice.tanh
    assert tilery.language.extra.libdevice.__name__.startswith("tilery.")
    assert repr(triton.language.bfloat16) == "triton.language.bfloat16"


def test_the_driver_describes_the_current_target(triton):
    importlib.import_module("triton.runtime.driver")
    active = triton.runtime.driver.active
    assert active.get_current_target().backend == "cpu"
    assert active.utils.get_device_properties(0)["multiprocessor_count"] >= 1
    with tilery.target("sim:sm_80"):
        assert active.get_current_target() == tilery.GPUTarget("cuda", 80, 32)
        assert active.utils.get_device_properties(0)["max_shared_mem"] == 163 << 10


def test_knobs_set_what_they_name_and_are_restored(triton, monkeypatch):
    monkeypatch.delenv("TILERY_TARGET", raising=False)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        assert tilery.plan.targets.current_target() == "interpreter"
    assert tilery.plan.targets.current_target() == "cpu"
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
    assert triton.knobs.compilation.always_compile is None


def test_knobs_of_fusion_reach_a_launch(triton, monkeypatch):
    @tilery.jit
    def kernel(x):
        tl.store(x, 1)

    def fuses(**options):
        return kernel[(1,)](np.zeros(1), **options).metadata.enable_fp_fusion

    monkeypatch.setenv("TILERY_TARGET", "cpu")
    language = triton.knobs.language
    with language.scope():
        language.default_fp_fusion = False
        assert not fuses() and fuses(enable_fp_fusion=True)
        language.force_disable_fp_fusion = True
        assert not fuses(enable_fp_fusion=True)
    assert language.default_fp_fusion and fuses()
    assert "TRITON_DEFAULT_FP_FUSION" not in os.environ


def test_what_is_missing_is_missing_as_python_expects(triton):
    assert importlib.metadata.version("triton") == triton.__version__ == TRITON_VERSION
    assert importlib.util.find_spec("triton.experimental") is None
    assert not hasattr(triton, "ops")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("triton.language.extra.hip.libdevice")


def test_an_imported_triton_is_displaced_and_comes_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", earlier := object())
    tilery.compat.install()
    tilery.compat.install()
    assert importlib.import_module("triton").jit is tilery.jit
    tilery.compat.uninstall()
    assert sys.modules["triton"] is earlier


def run(*arguments, cwd):
    command = [sys.executable, "-m", "tilery.compat", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


SCRIPT = """
import subprocess, sys
import numpy as np
import triton
import triton.language as tl

@triton.jit
def kernel(out, value):
    tl.store(out + tl.arange(0, 3), value)

def test_kernel():
    out = np.zeros(3, np.int32)
    kernel[(1,)](out, 7)
    assert out.tolist() == [7, 7, 7]

if __name__ == "__main__":
    test_kernel()
    print(sys.argv[1:], flush=True)
    subprocess.run([sys.executable, "-c", "import triton.language as tl; print(tl.__name__)"])
    sys.exit(3)
"""


def test_a_script_and_its_children_get_tilery(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run("script.py", "-m", "x", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "['-m', 'x']\ntilery.language\n"), done.stderr


def test_pytest_runs_under_it(tmp_path):
    (tmp_path / "test_it.py").write_text(SCRIPT)
    done = run("-m", "pytest", "-q", "-p", "no:hypothesispytest", cwd=tmp_path)
    assert "1 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("arguments", [[], ["absent.py"], ["-m", "absent"], ["-m"]])
def test_wrong_usage(arguments, tmp_path):
    done = run(*arguments, cwd=tmp_path)
    assert (done.returncode, "usage:" in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        False,
    )


def test_pytorch_compiles_after_it(tmp_path):
    pytest.importorskip("torch")
    code = """
import torch, torch._inductor.runtime.triton_helpers
compiled = torch.compile(lambda x: x.sin() + 1, backend="aot_eager", fullgraph=True)
print(compiled(torch.zeros(2)).tolist())
"""
    done = run("-c", code, cwd=tmp_path)
    assert done.stdout == "[1.0, 1.0]\n", done.stderr


def test_an_installed_triton_lends_its_plain_helpers(triton):
    ragged = pytest.importorskip("triton.tools.ragged_tma")

    @tilery.jit
    def kernel(rows, out):
        block = ragged.load_ragged(rows, 1, 2, [0, 0])
        tl.store(out + tl.arange(0, 4)[:, None] * 2 + tl.arange(0, 2), block)

    x, out = pytest.importorskip("torch").arange(8.0).reshape(4, 2), np.ones((4, 2), np.float32)
    kernel[(1,)](ragged.create_ragged_descriptor(x, [4, 2]), out)
    assert out.tolist() == [[2, 3], [4, 5], [0, 0], [0, 0]]


def test_launch_hooks_are_added_and_removed(triton):
    @tilery.jit
    def kernel(x):
        pass

    hooks, seen = triton.knobs.runtime.launch_enter_hook, []

    def note(facts):
        seen.append(facts.get()["grid"][0])

    kernel[(1,)](0)
    with triton.knobs.runtime.scope():
        hooks.add(note)
        hooks.add(lambda _: seen.append("second"))
        kernel[(2,)](0)
        hooks.remove(note)
        kernel[(3,)](0)
    kernel[(4,)](0)
    assert seen == [2, "second", "second"]
    assert tilery.CompiledKernel.launch_enter_hook is None


@pytest.mark.parametrize("borrowed", [finder.BORROWED, ()], ids=["with Triton", "without"])
def test_suites_of_any_release_find_their_helpers(triton, monkeypatch, borrowed):
    pytest.importorskip("torch")
    monkeypatch.setattr(finder, "BORROWED", borrowed)
    from triton._internal_testing import get_arch, is_cuda, is_hip_mi300

    assert not (get_arch() or is_cuda() or is_hip_mi300())
    with pytest.raises(ImportError):
        from triton._internal_testing import absent  # noqa: F401


def test_tritons_own_helper_clears_and_restores_our_knobs(triton, monkeypatch):
    pytest.importorskip("torch")
    theirs = importlib.import_module("triton._internal_testing")
    if not hasattr(theirs, "_fresh_knobs_impl"):
        pytest.skip("Triton is not installed")
    monkeypatch.setenv("TRITON_DEBUG", "1")
    clear, restore = theirs._fresh_knobs_impl()
    assert not clear().runtime.debug
    restore()
    assert triton.knobs.runtime.debug


def test_our_helpers_draw_and_convert_as_tritons_do(triton):
    pytest.importorskip("torch")
    from tilery.compat import suite_helpers as ours

    theirs = importlib.import_module("triton._internal_testing")
    if theirs is ours:
        pytest.skip("Triton is not installed")
    for name, value in vars(ours).items():
        assert not isinstance(value, list) or value == getattr(theirs, name)
    for name in [*ours.dtypes_with_bfloat16, "bool", "float8e5"]:
        for bounds in ({}, {"low": -1, "high": 2}):
            x = ours.numpy_random((2, 9), name, **bounds)
            np.testing.assert_array_equal(
                x, theirs.numpy_random((2, 9), name, **bounds), strict=True
            )
        argument = ours.to_triton(x, "cpu", name)
        assert argument.dtype == theirs.to_triton(x, "cpu", name).dtype
        if name != "float8e5":
            np.testing.assert_array_equal(ours.to_numpy(argument), x, strict=True)
            assert ours.str_to_triton_dtype(name) == theirs.str_to_triton_dtype(name)
