"""The meaning of each kind of parameter, on every target."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilery
from support.specs import refused, write_spec

pytestmark = pytest.mark.usefixtures("target")

DOUBLE = """
kernel k(x: T[...M, N], out y: T[...M, N]) {
    cols = program_id(1) * 4 + arange(4)
    y[program_id(0), cols] = 2 * x[program_id(0), cols]
}
"""


@pytest.fixture
def load(tmp_path):
    return lambda kernels, rest="launch: {grid: 1}": tilery.load(
        write_spec(tmp_path, kernels, rest)
    )


@pytest.fixture(scope="module")
def double(tmp_path_factory):
    rest = "types: {T: [f32, bf16, i32]}\nlaunch: {grid: [M, cdiv(N, 4)]}"
    return tilery.load(write_spec(tmp_path_factory.mktemp("double"), DOUBLE, rest))


def misaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def in_records(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "sliced": lambda x: x[:, 1:3, ::2],
    "one row": lambda x: x[1, 2],
    "one column": lambda x: x[0, :, 2:3],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "in records": in_records,
    "in records, reversed": lambda x: in_records(x)[::-1, ::-1, ::-1],
    "no rows": lambda x: x[:, :0],
    "no columns": lambda x: x[..., :0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_layout_in_and_out(double, view):
    x = view(np.arange(84, dtype=np.float32).reshape(3, 4, 7))
    assert_array_equal(double(x), 2 * x, strict=True)
    y = view(np.zeros((3, 4, 7), np.float32))
    assert double(x, y=y) is y
    assert_array_equal(y, 2 * x)


def test_a_strided_output_leaves_its_gaps_alone(double):
    whole = np.full((3, 4, 7), -1, np.int32)
    double(np.ones((3, 2, 4), np.int32), y=whole[:, 1:3, ::2])
    assert (whole == 2).sum() == 24
    assert (whole == -1).sum() == 60


def test_broadcast_and_read_only_inputs(double):
    x = np.broadcast_to(np.arange(5).astype(ml_dtypes.bfloat16), (2, 3, 5))
    assert_array_equal(double(x), x + x, strict=True)


def test_an_output_may_be_the_input(double):
    x = np.arange(14, dtype=np.int32).reshape(2, 7)
    double(x, y=x)
    assert_array_equal(x.ravel(), 2 * np.arange(14))


def test_an_input_is_read_before_an_output_overwrites_it(load):
    op = load("""
        kernel k(x: i32[N], out y: i32[N]) {
            for i in range(N) { y[i] = x[0] + 1 }
        }""")
    x = np.zeros(4, np.int32)
    assert op(x).tolist() == [1, 1, 1, 1]
    assert op(x, y=x).tolist() == [1, 1, 1, 1]


def test_a_constant_must_be_of_its_defaults_kind(load):
    op = load(
        """
        kernel k(out y: f32[], const FLAG = false, const GAIN = 1, const HOW = "a", const A = f32,
                 const SET, const ANY = none) {
            y[] = where(FLAG, 2, 1) * GAIN + where(SET, 10, 0)
        }""",
        "launch: {grid: 1, constants: {SET: false}}",
    )
    assert op(FLAG=np.True_, GAIN=0.5, HOW="b", A=np.float16, SET=1, ANY="text") == 11
    wrong = {"FLAG": ["none", "", 2, (), np.float32], "GAIN": ["2"], "HOW": [True], "A": ["f16", 1]}
    for name, values in (wrong | {"SET": ["false"]}).items():
        for value in values:
            with refused("argument-kind", f"`{name}` must be"):
                op(**{name: value})


def test_a_spec_cannot_give_text_for_a_flag(load):
    kernel = "kernel k(out y: f32[], const FLAG = false) { if FLAG { y[] = 1 } }"
    with refused("argument-kind", "`FLAG` must be true or false", "'no'"):
        load(kernel, "launch: {grid: 1, constants: {FLAG: '\"no\"'}}")()


def test_optional_and_broadcast_arrays(load):
    op = load(
        """
        kernel k(bias: f32[B|1, N] = none, x: f32[B, N], out y: f32[B, N]) {
            b, i = program_id(0), arange(8)
            v = x[b, i]
            if bias is not none { v += bias[b, i] }
            y[b, i] = v
        }""",
        "launch: {grid: B}",
    )
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    assert_array_equal(op(None, x), x)
    assert_array_equal(op(x=x), x)
    assert_array_equal(op(x[1:2], x), x + x[1])
    assert_array_equal(op(x, x), x + x)
    with refused("argument-size", "`bias`", "must be 3 or 1, as in `x`"):
        op(x[:2], x)


def test_derived_sizes_and_several_outputs(load):
    op = load("""
        kernel k(x: f32[N], w: f32[const W], out y: f32[L = N - W + 1], out size: i64[]) {
            for i in range(L) { y[i] = sum(x[i + arange(W)] * w[arange(W)]) }
            size[] = L
        }""")
    x, w = np.arange(7, dtype=np.float32), np.float32([1, 2, 3])
    y, size = op(x, w)
    assert_array_equal(y, np.correlate(x, w))
    assert_array_equal(size, np.array(5), strict=True)
    with refused("argument-size", "`y`", "must be 5"):
        op(x, w, y=np.zeros(6, np.float32))
    with refused("bad-size", "-1"):
        op(x[:1], w)


def test_a_filled_output_is_filled_at_every_call(load):
    op = load(
        "kernel k(x: i64[N], out bins: i32[B] = 0) { atomic_add(bins[x[program_id(0)]], 1) }",
        "launch: {grid: N}",
    )
    x, bins = np.array([0, 2, 2, 9, -1]), np.full(3, 7, np.int32)
    for _ in range(2):
        assert op(x, bins=bins).tolist() == [1, 0, 2]
    assert op(x, B=4).tolist() == [1, 0, 2, 0]
    assert op(x[:0], B=2).tolist() == [0, 0]
    with refused("missing-argument", "pass `B=`"):
        op(x)


def test_inout_and_scalars(load):
    op = load(
        "kernel k(inout y: T[N], alpha: T = 1 / N, on: bool = true) {\n"
        "    if on { y[arange(8)] += alpha }\n}",
        "types: {T: [f32, f64]}\nlaunch: {grid: 1}",
    )
    y = np.zeros(4)
    assert op(y) is None
    op(y, 0.1)
    op(y, alpha=np.float32(2))
    op(y, 5, on=False)
    assert_array_equal(y, np.full(4, 0.25 + 0.1 + 2))


def test_a_scalar_may_decide_shapes_and_the_grid(load):
    op = load(
        "kernel k(n: i32, step: i32, out y: i32[2 * n]) {\n"
        "    y[program_id(0)] = step * program_id(0)\n}",
        "launch: {grid: 2 * n}",
    )
    for n, step in [(2, 3), (3, 3), (3, 5), (1, 1), (2, 1), (0, 2)]:
        assert op(n, step).tolist() == [step * i for i in range(2 * n)]


def test_the_caller_wins_over_the_device_and_that_over_the_spec(load):
    op = load(
        "kernel k(out y: f64[3], const A = 1, const B = 1, const C = 1) {\n"
        "    y[0] = A\n    y[1] = B\n    y[2] = C\n}",
        "launch: {grid: 1, constants: {B: 2, C: 2}, cpu: {constants: {C: B + 1}}}",
    )
    assert op().tolist() == [1, 2, 3]
    assert op(B=5, num_warps=8).tolist() == [1, 5, 6]
    assert np.signbit([op(A=0.0)[0], op(A=-0.0)[0]]).tolist() == [False, True]


def test_a_type_that_no_input_gives(load):
    op = load("kernel k(out y: U[]) { y[] = 3 }", "types: {U: [f16, i8]}\nlaunch: {grid: 1}")
    for spelling in ("f16", np.float16, np.dtype("float16")):
        assert_array_equal(op(U=spelling), np.array(3, np.float16), strict=True)
    assert op(y=np.zeros((), np.int8)) == 3
    with refused("missing-argument", "`U=`"):
        op()


RAW = """
kernel k(x_ptr: *f32, y_ptr: *f32, n: i32, pitch: i64, gain: f32, const BLOCK) {
    row, cols = program_id(0), arange(BLOCK)
    v = load(x_ptr + row * pitch + cols, mask=cols < n)
    store(y_ptr + row * n + cols, gain * v, mask=cols < n)
}
"""
RAW_SPEC = """
params:
  x: f32[M|1, N]
  gain: f32 = 2
  y: out f32[M, N]
bind: {x_ptr: x, y_ptr: y, n: N, pitch: stride(x, 0)}
launch: {grid: M, constants: {BLOCK: 8}}
"""


@pytest.mark.parametrize("pitch", ["stride(x, 0)", "N"])
def test_raw_pointers_get_copies_where_strides_are_not_passed_on(load, pitch):
    op = load(RAW, RAW_SPEC.replace("stride(x, 0)", pitch))
    whole = np.arange(48, dtype=np.float32).reshape(6, 8)
    for x in (whole, whole[::-2, 1:6], whole.T, whole[:, ::2]):
        assert_array_equal(op(x), 2 * x)
        y = np.zeros(x.shape[::-1], np.float32).T
        assert_array_equal(op(x, 3, y=y), 3 * x)
    assert_array_equal(op(whole[2:3], M=3), 2 * whole[[2, 2, 2]])


def test_a_raw_kernel_may_not_write_an_input(load):
    op = load(RAW, RAW_SPEC.replace("x_ptr: x, y_ptr: y", "x_ptr: y, y_ptr: x"))
    with refused("spec-writes-input", "`x`"):
        op(np.ones((2, 2), np.float32))


SPLIT_SUM = """
kernel sums(x: T[...N], out parts: f32[P = cdiv(N, BLOCK)], const BLOCK) {
    parts[program_id(0)] = sum(f32(x[program_id(0) * BLOCK + arange(BLOCK)]))
}
kernel finish(x: f32[P], gain: f32, out total: f32[] = 0) {
    atomic_add(total[], gain * x[program_id(0)])
}
"""


def test_steps_pass_scratch_on_and_may_reuse_a_kernel(load):
    op = load(
        SPLIT_SUM,
        """
        types: {T: [f16]}
        params:
          x: T[M, N]
          gain: f32 = 1
          total: out f32[]
        steps:
          - kernel: sums
            launch: &launch {grid: P, constants: {BLOCK: 4}}
          - {kernel: sums, launch: *launch, bind: {x: parts, parts: fewer}}
          - {kernel: finish, launch: {grid: P}, bind: {x: fewer}}
        """,
    )
    x = np.arange(70, dtype=np.float16).reshape(7, 10)
    assert_allclose([op(x), op(x, 2), op(x, 3), op(x, BLOCK=3)], np.array([1, 2, 3, 1]) * 2415)
    assert op(x[:, ::3]) == x[:, ::3].astype(int).sum()
    assert op(x[:0]) == 0


OPTIONAL_STEP = """
kernel squares(x: f32[N], out extra: f32[N]) { extra[program_id(0)] = x[program_id(0)] ** 2 }
kernel total(x: f32[N], extra: f32[N] = none, out y: f32[N]) {
    i = program_id(0)
    y[i] = x[i]
    if extra is not none { y[i] = x[i] + extra[i] }
}
"""
WITH_WHEN = """
params: {x: "f32[N]", y: "out f32[N]", MORE: const = false}
steps:
  - {kernel: squares, launch: {grid: N, when: %s, cuda: {when: true}}}
  - {kernel: total, launch: {grid: N}}
"""


def test_a_step_and_its_scratch_may_be_left_out(load):
    op, x = load(OPTIONAL_STEP, WITH_WHEN % "MORE"), np.float32([2, 3])
    assert (op(x).tolist(), op(x, MORE=True).tolist()) == ([2, 3], [6, 12])
    with tilery.target("sim:sm_80"):
        assert op(x).tolist() == [6, 12]


def test_no_size_decides_whether_a_step_is_left_out(load):
    with refused("spec-value", "`when` cannot depend on `N`"):
        load(OPTIONAL_STEP, WITH_WHEN % "N > 1")
    with refused("unknown-name", "MOAR"):
        load(OPTIONAL_STEP, WITH_WHEN % "MOAR")


def test_a_failed_assertion_is_a_kernel_error(load):
    op = load('kernel k(n: i32) { assert n > 0, "n is small" }')
    assert op(1) is None
    with pytest.raises(tilery.KernelError, match="n is small"):
        op(0)


def test_a_size_plus_or_minus_constants_is_solved(load):
    op = load("""
        kernel k(a: f32[M + 1], b: f32[PAD + N - 3], out y: i64[M, N] = 0, const PAD = 1) {
            y[0, 0] = 10 * M + N
        }""")
    a = np.zeros(3, np.float32)
    y = op(a, a)
    assert (y.shape, y[0, 0]) == ((2, 5), 25)
    assert op(a[:1], a, PAD=4).shape == (0, 2)
    with refused("argument-size", "`M + 1` of `a` must be at least 1, but it is 0"):
        op(a[:0], a)
    with refused("argument-size", "`M + 1` of `a` must be 4"):
        op(a, a, y=np.zeros((3, 5), np.int64))


@pytest.mark.parametrize(
    ("border", "mode"), [("clamp", "edge"), ("wrap", "wrap"), ("mirror", "reflect")]
)
def test_borders(load, border, mode):
    op = load(f"""
        kernel k(x: f32[M, N], out y: f32[M + 14, N + 14], out total: f32[]) {{
            i = arange(20)
            y[i, i] = x[i - 7, i - 7, border="{border}"]
            total[] = sum(x[0, i - 1, border="{border}"] + x[0, i])
        }}""")
    for shape in ((3, 4), (1, 2)):
        x = np.arange(1, 13, dtype=np.float32).reshape(3, 4)[: shape[0], : shape[1]]
        y, total = op(x)
        assert_array_equal(y, np.pad(x, 7, mode))
        assert total == np.pad(x[0], 1, mode)[:-2].sum() + x[0].sum()
    assert_array_equal(op(np.zeros((0, 3), np.float32))[0], np.zeros((14, 17)))
