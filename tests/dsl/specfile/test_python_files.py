from textwrap import dedent

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.specs import refused
from tilery.specfile.origins import Embedded, Origin
from tilery.specfile.reader import load_spec

SOURCE = """\
import tilery
import tilery.language as tl

@tilery.jit
def same(v):
    return v

@tilery.autotune([tilery.Config({"BLOCK": 1})], key=[])
@tilery.jit
def k(x_ptr, y_ptr, bias, n, step, scale, spare=None, shift=1, F: tl.constexpr = same,
      WIDE: tl.constexpr = tl.float32, BLOCK: tl.constexpr = 2):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = F(tl.load(x_ptr + i * step, mask=i < n).to(WIDE)) * scale + shift
    if bias is not None:
        v += tl.load(bias + i, mask=i < n)
    tl.static_assert(spare is None)
    tl.store(y_ptr + i, v, mask=i < n)
"""
SPEC = """\
version: 1
name: k
source: k.py
types: {T: [f32, f16]}
launch: {heuristic: {kind: pointwise, blocks: {BLOCK: N}}}
bind: {x_ptr: x, y_ptr: y, n: N, step: "stride(x, 0)"}
params:
  x: T[N]
  bias: T[N] = none
  scale: f32 = 2
  y: out T[N]
"""


def write(folder, source=SOURCE, spec=SPEC):
    (folder / "k.py").write_text(dedent(source))
    (folder / "k.yaml").write_text(spec)
    return folder / "k.yaml"


def test_a_python_kernel_becomes_an_op(tmp_path, target):
    op, x = tilery.load(write(tmp_path)), np.arange(40, dtype=np.float16)[::2]
    assert_array_equal(op(x), 2 * x + 1, strict=True)
    assert_array_equal(op(x, x, 3, BLOCK=8), 4 * x + 1)


def test_bindings_run_their_own_text(tmp_path, monkeypatch):
    write(tmp_path)
    load_spec("k.yaml", recording := Origin(tmp_path))
    write(tmp_path, SOURCE.replace("* scale", "* 0"))
    monkeypatch.chdir(tmp_path)
    x = np.ones(3, np.float32)
    assert_array_equal(tilery.Op(load_spec("k.yaml", Embedded(recording.texts)))(x), [3, 3, 3])
    assert_array_equal(tilery.load("k.yaml")(x), [1, 1, 1])


def test_an_input_may_not_be_written(tmp_path):
    op = tilery.load(write(tmp_path, SOURCE.replace("store(y_ptr", "store(x_ptr")))
    with refused("spec-writes-input", "`x`"):
        op(np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("source", "spec", "code", "words"),
    [
        ("\n\nimport absent_module", SPEC, "spec-source", "k.py:3"),
        ("\ndef k(:", SPEC, "spec-source", "k.py:2"),
        ("raise SystemExit", SPEC, "spec-source", "SystemExit"),
        ("def k(): pass", SPEC, "unknown-kernel", "`tilery.jit`"),
        (SOURCE, SPEC + "kernel: sam", "unknown-kernel", "did you mean `same`"),
        (SOURCE, SPEC.partition("params")[0], "spec-missing-key", "`params`"),
        (SOURCE, SPEC.replace("n: N, ", ""), "spec-unbound", "k.py:10"),
        (SOURCE, SPEC.replace("x_ptr: x,", "x_ptr: xx,"), "unknown-name", "did you mean `x`"),
    ],
)
def test_mistakes(tmp_path, source, spec, code, words):
    with refused(code, words):
        load_spec(write(tmp_path, source, spec))
