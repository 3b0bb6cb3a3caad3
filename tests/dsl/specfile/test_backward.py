import numpy as np
import pytest

import tilery
from support.specs import refused, write_spec
from tilery.frontend.expressions import Expression
from tilery.runtime.op import Op
from tilery.specfile.origins import Embedded, Origin
from tilery.specfile.reader import load_spec

FORWARD = """
kernel k(x: f32[N], scale: f32, out y: f32[N], const ODD = false, const BLOCK, const WIDTH) {
    y[arange(BLOCK)] = x[arange(BLOCK)] * scale
}
"""
REST = """
    launch: {grid: 1, constants: {BLOCK: 8, WIDTH: 4}, tune: {space: {WIDTH: [4, 8]}}}
    backward: back/back.yaml
"""
BACK = "version: 1\nname: back\nsource: back.tile\nlaunch: {grid: 1, constants: {BLOCK: 2}}\n"


def write_pair(folder, parameters, spec=BACK):
    (folder / "back").mkdir()
    (folder / "back/back.tile").write_text(f"kernel back({parameters}, const BLOCK) {{}}")
    (folder / "back/back.yaml").write_text(spec)
    return write_spec(folder, FORWARD, REST)


def test_the_backward_op_takes_what_it_names_and_does_not_set(tmp_path):
    parameters = "grad_y: f32[N], y: f32[N], scale: f32, out grad_x: f32[N], const ODD"
    spec = load_spec(write_pair(tmp_path, parameters))
    assert spec.backward.name == "back"
    assert spec.saved_for_backward == ("y", "scale", "ODD", "N")


def test_bindings_hold_the_backward_spec(tmp_path):
    write_pair(tmp_path, "grad_y: f32[N], out grad_x: f32[N]")
    load_spec("k.yaml", recording := Origin(tmp_path))
    assert load_spec("k.yaml", Embedded(recording.texts)).backward.name == "back"


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ("grad_z: f32[N], out grad_x: f32[N]", "did you mean `grad_y`"),
        ("grad_y: f32[N], out dx: f32[N]", "writes `dx`"),
        ("grad_y: f32[N], inout x: f32[N]", "writes `x`"),
        ("grad_y: f32[N], out grad_x: f32[N], const WIDTH", "takes `WIDTH`"),
    ],
)
def test_a_backward_op_that_does_not_fit(tmp_path, parameters, words):
    with refused("spec-backward", "k.yaml:5", words):
        load_spec(write_pair(tmp_path, parameters))


def test_a_missing_file_is_reported_where_it_is_named(tmp_path):
    with refused("unreadable-file", "k.yaml:5"):
        load_spec(write_spec(tmp_path, FORWARD, REST))


def test_a_circle_of_backward_specs(tmp_path):
    with refused("spec-cycle", "back.yaml:5"):
        load_spec(write_pair(tmp_path, "out grad_x: f32[N]", BACK + "backward: ../k.yaml"))


def write_with_declared(folder, parameters, body="axis i < N\ny[i] = x[i] * scale", more=""):
    rest = REST.replace("backward: back/back.yaml", f"declared: same{more}")
    return write_spec(folder, f"{FORWARD}kernel same({parameters}) {{\n{body}\n}}", rest)


@pytest.mark.parametrize("scale", ["scale: f32", "const scale"])
def test_a_gradient_from_a_declared_kernel(tmp_path, scale):
    op = tilery.load(write_with_declared(tmp_path, f"x: f32[N], {scale}, out y: f32[N], const ODD"))
    for factor in (2.0, -0.5):
        y, pullback = op.vjp(np.ones(3, np.float32), factor)
        assert pullback(y)["x"].tolist() == [factor**2] * 3


def test_calls_prefer_the_declared_kernel_unless_they_steer_the_explicit_one(tmp_path):
    """The explicit kernel stops at its block, which tells the two apart."""
    path = write_with_declared(tmp_path, "x: f32[N], const scale, out y: f32[N]")
    path.write_text(path.read_text().replace("grid: 1,", "grid: 1, cpu: {prefer_declared: true},"))
    op, x = tilery.load(path), np.ones(12, np.float32)

    def written(scale, **constants):
        return op(x, scale, y=np.zeros_like(x), **constants).sum() / scale

    with tilery.target("cpu"):
        assert [written(scale) for scale in (2.0, 2.0, 2.0, 3.0)] == [12] * 4
        assert (written(2.0, BLOCK=4), written(2.0, ODD=True)) == (4, 8)
    with tilery.target("interpreter"):
        assert written(2.0) == 8


@pytest.mark.parametrize("tuned", [0, 1])
def test_tuning_any_step_sets_the_declared_kernel_aside(tmp_path, tuned):
    source = """
    kernel k(x: f32[N], out y: f32[N], const BLOCK) { y[arange(BLOCK)] = x[arange(BLOCK)] }
    kernel same(x: f32[N], out y: f32[N]) {
        axis i < N
        y[i] = x[i]
    }"""
    rest = """
    declared: same
    params: {x: "f32[N]", y: "out f32[N]"}
    steps:
      - {kernel: k, launch: {grid: 1, prefer_declared: true, constants: {BLOCK: 2}}}
      - {kernel: k, launch: {grid: 1, constants: {BLOCK: 2}}}
    """
    spec, x = load_spec(write_spec(tmp_path, source, rest)), np.ones(12, np.float32)
    specs = spec, spec.with_settings(tuned, "cpu", {"BLOCK": Expression(8, spec.span)})
    with tilery.target("cpu"):
        assert [Op(each)(x, y=np.zeros_like(x)).sum() for each in specs] == [12, 8]


def test_there_is_no_declared_kernel_to_prefer(tmp_path):
    rest = "launch: {grid: 1, prefer_declared: true, constants: {BLOCK: 8, WIDTH: 4}}"
    with refused("spec-conflict", "k.yaml:4", "has the key `declared`"):
        load_spec(write_spec(tmp_path, FORWARD, rest))


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ("x: f32[N], out y: f32[N]", "does not take `scale`"),
        ("x: f32[M], scale: f32, out y: f32[N]", "but the op takes `x: f32[N]`"),
        ("x: f32[N] = none, scale: f32, out y: f32[N]", "but the op takes `x: f32[N]`"),
        ("x: f32[N], scale: f32, shift: f32, out y: f32[N]", "takes `shift`"),
        ("x: f32[N], scale: f32, out y: f32[N], const WIDTH", "takes `WIDTH`"),
    ],
)
def test_a_declared_kernel_that_does_not_fit(tmp_path, parameters, words):
    with refused("spec-backward", "k.yaml:5", words):
        load_spec(write_with_declared(tmp_path, parameters))


def test_declared_names_a_declared_kernel_and_excludes_backward(tmp_path):
    parameters = "x: f32[N], scale: f32, out y: f32[N]"
    with refused("spec-backward", "k.yaml:5", "`same` is no declared kernel"):
        load_spec(write_with_declared(tmp_path, parameters, "y[0] = x[0]"))
    write_pair(tmp_path, "out grad_x: f32[N]")
    with refused("spec-backward", "each give the gradient"):
        load_spec(write_with_declared(tmp_path, parameters, more="\n    backward: back/back.yaml"))


SQUARE = """
kernel saving(x: f32[N], out y: f32[N], out slope: f32[N] = none) {
    i = program_id(0)
    y[i] = x[i] ** 2
    if slope is not none { slope[i] = 2 * x[i] }
}
kernel plain(x: f32[N], out y: f32[N]) { y[program_id(0)] = x[program_id(0)] ** 2 }
"""
SQUARE_BACK = """
kernel back(x: f32[N], grad_y: f32[N], slope: f32[N] = none, out grad_x: f32[N], const BLOCK) {
    i = arange(BLOCK)
    if slope is none { grad_x[i] = 2 * x[i] * grad_y[i] } else { grad_x[i] = slope[i] * grad_y[i] }
}
"""


@pytest.mark.parametrize(
    ("steps", "saved"),
    [
        ("{kernel: saving, launch: {grid: N}}", 2),
        ("{kernel: saving, launch: {grid: N}, bind: {slope: none}}", 1),
        ("{kernel: saving, launch: {grid: N, when: false}}, {kernel: plain, launch: {grid: N}}", 1),
    ],
)
def test_only_residuals_that_a_step_writes_are_handed_on(tmp_path, steps, saved):
    torch = pytest.importorskip("torch")
    (tmp_path / "back.tile").write_text(SQUARE_BACK)
    (tmp_path / "back.yaml").write_text(BACK)
    rest = f'backward: back.yaml\nparams: {{x: "f32[N]", y: "out f32[N]"}}\nsteps: [{steps}]'
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    y = tilery.load(write_spec(tmp_path, SQUARE, rest))(x)
    assert len(y.grad_fn.saved_tensors) == saved
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [4, 6]
