"""What a user of any system does first, and the library's code for a system that is not here."""

import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding as llvm

import tilery
from support.library import check_results, small_call
from support.specs import COPY, write_spec
from support.systems import EMULATED, only_on
from tilery.launch.native import entries
from tilery.plan.dry_run import plan_sample
from tilery.specfile.library import library_specs
from tilery_compiler.llvm import host, jit
from tilery_compiler.system import HOST
from tilery_compiler.targets.cpu.runtime import pool

MAC = jit.Processor("arm64-apple-darwin23.0.0", "apple-m1")
#: All are in libSystem.
IN_MACOS = {
    *("bzero", "calloc", "free", "malloc", "memcmp", "memcpy", "memmove", "memset"),
    *("strcmp", "strncmp", "sysconf", "_NSGetEnviron", "clock_gettime_nsec_np"),
    *("pthread_create", "pthread_join", "pthread_self", "sched_yield", "usleep"),
    *("pthread_getspecific", "pthread_setspecific"),
}
#: For the ops whose small call would be a single program, and so meet no second thread.
LARGER = {
    **{name: {"N": 200_003} for name in ("add", "add_backward", "gelu", "gelu_backward")},
    **{name: {"N": 259} for name in ("linear_int4", "linear_int8")},
    "column_sum": {"M": 1031, "N": 515},
    "dropout": {"N": 200_003, "p": 0.25},
    "histogram": {"N": 200_003},
}
every_op = pytest.mark.parametrize("name", library_specs())


@every_op
def test_an_op_matches_its_reference(name, rng, monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    op = getattr(tilery.ops, name)
    sample = small_call(op.dispatcher.spec, "cpu", LARGER.get(name))
    for _ in range(3):  # The third is a shortcut.
        check_results(op, sample, rng)
    plan, _ = plan_sample(op.dispatcher.spec, sample, op.dispatcher.variants, "cpu")
    assert max(math.prod(launch.grid) for launch in plan.launches) > 1 or pool.thread_count() == 1


def test_a_declared_kernel_and_its_gradient(rng, monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    op = tilery.loads("""
        kernel k(x: f32[M, K], w: f32[K, N], out y: f32[M, N]) {
            axis m < M, k < K, n < N
            y[m, n] = tanh(sum(x[m, k] * w[k, n], k))
        }
    """).k
    x, w, dy = (
        rng.normal(0, 0.3, size).astype("f4") for size in [(515, 67), (67, 131), (515, 131)]
    )
    y, pullback = op.vjp(x, w)
    expected = np.tanh(x.astype("f8") @ w)
    inner, gradients = dy * (1 - expected**2), pullback(dy)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(gradients["x"], inner @ w.T, atol=1e-4)
    np.testing.assert_allclose(gradients["w"], x.T @ inner, atol=1e-4)


def link_for_a_mac(text, exports):
    """With the linker that a Mac would use, and far from its imports. Nothing is run."""
    code = jit.machine_code(text, MAC)
    assert code.startswith(b"\xcf\xfa\xed\xfe")
    of_python = {name for name in re.findall(r"@(_?Py\w+)", text) if HOST.address_of(name)}
    builder = llvm.JITLibraryBuilder().add_object_img(code)
    for name in IN_MACOS | of_python:
        builder.import_symbol(f"_{name}", 2**33)
    for name in exports:
        builder.export_symbol(f"_{name}")
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    with engine, builder.link(engine, "mac") as library:
        assert all(library[f"_{name}"] for name in exports)


@only_on("linux")
@pytest.mark.skipif(bool(EMULATED), reason="says the same on any machine")
class TestForAMac:
    @every_op
    def test_an_op_needs_only_the_system_s_library(self, name):
        dispatcher = getattr(tilery.ops, name).dispatcher
        sample = small_call(dispatcher.spec, "cpu")
        plan, _ = plan_sample(dispatcher.spec, sample, dispatcher.variants, "cpu:aarch64")
        assert plan.launches
        for launch in plan.launches:
            link_for_a_mac(launch.variant().compilation.text("llvm"), ["tilery_run"])

    def test_the_runtime_needs_only_that_and_python(self):
        for texts, exports in (pool.modules(), pool.EXPORTS), ([entries.module()], ["call"]):
            link_for_a_mac(host.linked(texts, exports, MAC), exports)

    def test_any_other_import_is_noticed(self):
        with pytest.raises(RuntimeError, match="Failed to materialize"):
            link_for_a_mac("declare void @g()\ndefine void @f() { call void @g() ret void }", "f")


def test_commands_in_a_folder_with_an_awkward_name(tmp_path):
    """With Windows's line ends, letters outside its code page, and output to a pipe."""
    (folder := tmp_path / "ядро и пробел").mkdir()
    rest = """
        types: {T: [f32]}
        launch: {grid: [M, cdiv(N, BLOCK)], constants: {BLOCK: 8}}
        test: {reference: "numpy:copy", cases: [{M: 3, N: 20}]}
    """
    spec = write_spec(folder, f"# 核\n{COPY}", rest)
    for file in (spec, folder / "k.tile"):
        file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode())

    def command(*words, status=0):
        line = [sys.executable, "-m", "tilery", *map(str, words)]
        done = subprocess.run(line, capture_output=True, env=os.environ | {"LC_ALL": "C.UTF-8"})
        assert done.returncode == status, done
        return (done.stdout + done.stderr).decode()

    command("check", spec)
    command("test", spec, "--trials", "2", "--timeout", "600")  # An emulator may be slow.
    assert "ядро" in command("bindgen", spec, "-o", folder / "made")
    command("bindgen", spec, "-o", folder / "made", "--check")
    use = "import made, numpy; assert made.k(numpy.ones((2, 9), 'f4')).sum() == 18"
    subprocess.run([sys.executable, "-c", use], cwd=folder, check=True)
    assert "ядро" in command("run", folder / "absent.yaml", status=2)
