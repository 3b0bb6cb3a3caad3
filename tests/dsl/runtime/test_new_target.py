"""Follows the recipe for a new target: one class, and one row of the table."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilery
import tilery.language as tl
from support.specs import refused
from tilery_compiler.backend import CompileStage
from tilery_compiler.backend.target import FAMILIES, TYPICAL, Target, target_named
from tilery_compiler.diagnostics import Source
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.ir.printer import print_function
from tilery_compiler.targets.interpreter import Interpreter


class TextTarget(Target):
    """Its code is the optimised IR as text, which it parses. A model is a count of cores."""

    loads = "text"
    is_emulated = True
    loaded = []  # noqa: RUF012

    @property
    def properties(self):
        return replace(TYPICAL["cpu"], model="text", cores=int(self.model or 1))

    @property
    def stages(self):
        return {"text": CompileStage("optimized", print_function, holds=str, suffix=".txt")}

    def load(self, artifact):
        self.loaded.append(artifact)
        return Interpreter(parse_function(Source("code", artifact)))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "text", f"{__name__}:TextTarget")
    TextTarget.loaded.clear()
    yield
    target_named.cache_clear()


def double(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


def test_it_runs_an_op_of_the_library(rng):
    a, b = rng.standard_normal((2, 20, 20), np.float32)
    with tilery.target("text:3"):
        for _ in range(3):
            assert_allclose(tilery.ops.matmul(a, b), a @ b, atol=1e-5)
    assert len(TextTarget.loaded) == 1
    assert tilery.DeviceProperties.of("text:3").cores == 3


def test_it_runs_a_python_kernel_which_the_disk_cache_keeps():
    x = np.ones(20, np.float32)
    with tilery.target("text"):
        first, second = (tilery.jit(double)[(3,)](x, 19, BLOCK=8) for _ in range(2))
    assert_array_equal(x, [4] * 19 + [1])
    assert TextTarget.loaded == [first.asm["text"]] * 2
    assert "text" in first.metadata.seconds and not second.metadata.seconds


def test_it_gets_checks_of_bounds():
    with tilery.target("text+check"), refused("out-of-bounds", "`x`"):
        tilery.jit(double)[(3,)](np.ones(20, np.float32), 21, BLOCK=8)


def test_it_is_suggested():
    with refused("unknown-target", "`text`"), tilery.target("txet"):
        pass
