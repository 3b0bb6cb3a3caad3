"""Every op, for every type that it takes, on CPUs and GPUs against the interpreter.

Each test puts many ops in one kernel, since compiling takes longer than running.
"""

import itertools

import numpy as np
import pytest

from support.gpu import GPUS
from support.guarded import guarded
from support.ir_text import arguments, kernel
from support.lanewise import runnable_machine
from support.lowered import lowered
from support.numbers import assert_same_bits, edge_values, random_bits
from support.op_cases import Case
from tilery_compiler.analysis.simplify import unbroadcast
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.driver import Compilation
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import OP_DEFS, Block, InvalidIR, Value
from tilery_compiler.ir.types import (
    BOOL,
    DTYPES,
    F8E4M3,
    F16,
    F32,
    F64,
    I32,
    I64,
    Type,
    integer_type,
)

CPUS = ("cpu", "cpu:x86-64-v3", "cpu:x86-64")
APPROXIMATED = {ops.RSQRT, ops.EXP, ops.EXP2, ops.LOG, ops.LOG2, ops.SIN, ops.COS, ops.ERF}


every_back_end = pytest.mark.parametrize("target", ["cpu", *GPUS])


def every_type_and_machine(dtypes, cpus=CPUS):
    """GPUs take the types in turns, but for the one that only some of them can convert."""
    pairs = [
        (dtype, machine)
        for turn, dtype in enumerate(dtypes)
        for machine in (*cpus, *(GPUS if dtype is F8E4M3 else [GPUS[turn % len(GPUS)]]))
    ]
    return pytest.mark.parametrize(("dtype", "machine"), pairs, ids=str, indirect=["machine"])


@pytest.fixture(params=[*CPUS, *GPUS])
def machine(request):
    if request.param not in GPUS:
        runnable_machine(request.param.partition(":")[2] or None)
    return request.param


def same_value(actual, expected):
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


def within_two_places(actual, expected):
    far = (
        np.abs(np.subtract(*(x.view(f"i{x.itemsize}").astype(object) for x in (actual, expected))))
        > 2
    )
    assert_same_bits(actual[far], expected[far])


def small(rng, dtype, shape):
    """Values whose sums and products are exact."""
    return rng.integers(0, 2 if dtype is BOOL else 4, shape).astype(dtype.numpy)


def with_any_arity(b, kind, operands, **attrs):
    for count in (1, 2, 3):
        try:
            return b.emit(kind, *operands[:count], **attrs)
        except InvalidIR:
            continue
    return None


def test_the_records_say_which_ops_are_approximated():
    assert {kind for kind in OP_DEFS.values() if kind.approximated} == APPROXIMATED


@every_type_and_machine(DTYPES.values())
def test_elementwise_ops(dtype, machine, rng):
    case, edges = Case(), edge_values(dtype)
    pairs = np.array(list(itertools.product(edges, edges)), dtype.numpy).T
    columns = [*pairs, rng.permutation(pairs[0])]
    tiles = [case.input(np.concatenate([c, random_bits(rng, dtype, 201)]), dtype) for c in columns]
    # The approximations of GPUs have their own test.
    attrs = {"exact": True} if machine in GPUS and dtype.is_float else {}
    for kind in OP_DEFS.values():
        if kind.elementwise and (result := with_any_arity(case.b, kind, tiles, **attrs)):
            compare = (
                same_value if kind in (ops.MIN, ops.MAX) and dtype.is_float else assert_same_bits
            )
            case.output(result, within_two_places if kind in APPROXIMATED else compare)
    case.output(case.b.emit(ops.SELECT, case.b.emit(ops.LT, *tiles[1:]), *tiles[:2]))
    for target in DTYPES.values():
        case.output(case.b.emit(ops.CAST, tiles[0], to=target))
    if dtype is not BOOL:
        case.output(case.b.emit(ops.BITCAST, tiles[0], to=integer_type(dtype.bits, signed=False)))
    case.check(machine, num_warps=8)


def divisions(dtype, rng):
    """One awkward lane sends its neighbours the slow way, so each kind has a row of its own."""
    case, info, edges = Case(), np.finfo(dtype.numpy), edge_values(dtype)
    scales = [*2.0 ** rng.integers(info.minexp, info.maxexp - 1, 8), 1, info.tiny, info.max / 2]
    rows = [rng.uniform(1, 2, 64) * scale for scale in scales]
    rows += [41.0 * np.arange(64), *([x] * 64 for x in (-0.0, 0.0, np.inf)), np.resize(edges, 64)]
    divisors = [*edges, 41, -7, -info.max / 3, *(rng.uniform(1, 2, len(scales)) * scales)]
    tile = case.input(np.array(rows, dtype.numpy)[None], dtype)
    column = case.input(np.array(divisors, dtype.numpy)[:, None, None], dtype)
    case.output(case.b.apply(ops.DIV, tile, column, accuracy="rounded"))
    for constant in (41, 0.25, -8, info.smallest_subnormal, 2.0 ** (info.maxexp - 1)):
        case.output(case.b.apply(ops.DIV, tile, float(constant), accuracy="rounded"))
    return case


@every_type_and_machine([F32, F64])
def test_division_by_a_scalar_is_correctly_rounded(dtype, machine, rng):
    divisions(dtype, rng).check(machine)


def test_division_beside_wgmma_is_correctly_rounded(rng):
    case = divisions(F32, rng)
    pairs = np.array(list(itertools.product(edge_values(F32), repeat=2)), np.float32).T
    x, y = (case.input(np.concatenate([c, random_bits(rng, F32, 2000)]), F32) for c in pairs)
    case.output(case.b.apply(ops.DIV, x, y, accuracy="rounded"))
    square = case.input(small(rng, F16, (64, 64)), F16)
    start = case.b.const(0, F32, (64, 64))
    case.output(case.b.emit(ops.DOT, square, square, start, precision="ieee"))
    ptx = case.check("sim:sm_90").loadable
    assert "wgmma" in ptx
    assert "div.rn" not in ptx


@every_type_and_machine(DTYPES.values())
def test_rearranging_ops(dtype, machine, rng):
    case, shape = Case(), (2, 11, 19)
    b, tile = case.b, case.input(random_bits(rng, dtype, 418).reshape(shape), dtype)
    indices = case.input(rng.integers(-2, 21, shape, np.int32), I32)
    case.output(b.permute(tile, (2, 0, 1)))
    case.output(b.permute(tile, (1, 0, 2)))
    case.output(b.reshape(tile, (19, 22)))
    for axis in (1, 2):
        case.output(b.emit(ops.GATHER, tile, indices, axis=axis))
        case.output(b.emit(ops.SLICE, tile, axis=axis, start=10, step=-1, size=9))
    case.output(b.emit(ops.SLICE, tile, axis=2, start=3, step=1, size=1))
    case.output(b.emit(ops.CONCAT, tile, tile, axis=2))
    case.check(machine)


@every_type_and_machine(DTYPES.values())
def test_reductions_and_scans(dtype, machine, rng):
    case = Case()
    kinds = [ops.MAX] if dtype.bits <= 8 else [ops.ADD, ops.MIN]
    tile = case.input(small(rng, dtype, (7, 69)), dtype)
    for op, kind, axis in itertools.product((ops.REDUCE, ops.SCAN), kinds, (0, 1)):
        case.output(case.b.op(op, [tile], [case.b.combiner(kind, dtype)], axis=axis)[0])
    case.check(machine)


@pytest.mark.parametrize("shape", [(8, 530), (2, 6, 512)], ids=str)
def test_long_rows_of_unlike_lengths_reduce_side_by_side(shape, rng):
    case = Case()
    b, lengths = case.b, rng.choice([0, 5, 300, 512, 530], (*shape[:-1], 1)).astype(np.int32)
    for axis in range(len(shape)):
        mask = b.apply(ops.LT, b.lane_index(shape, len(shape) - 1), case.input(lengths, I32))
        pointers, _ = case.pointers(small(rng, F32, shape), F32)
        tile = b.emit(ops.LOAD, pointers, mask, b.const(3, F32, shape))
        case.output(b.op(ops.REDUCE, [tile], [b.combiner(ops.ADD, F32)], axis=axis)[0])
    case.check("cpu")


def test_extremes_skip_nan_unless_all_lanes_are_nan(machine):
    case, rows = Case(), np.full((3, 37), np.nan, np.float32)
    rows[1, 20], rows[2, :36] = -np.inf, np.arange(36)
    for kind, axis in itertools.product((ops.MIN, ops.MAX), (0, 1)):
        region = case.b.combiner(kind, F32)
        case.output(case.b.op(ops.REDUCE, [case.input(rows, F32)], [region], axis=axis)[0])
    case.check(machine)


def test_a_combiner_with_a_loop_runs_lane_by_lane(machine, rng):
    case = Case()
    b, tile = case.b, case.input(rng.integers(1, 9, (5, 21), np.int32) * 6, I32)
    for op, axis in itertools.product((ops.REDUCE, ops.SCAN), (0, 1)):
        with b.inside(Block([Value(Type(I32)), Value(Type(I32))])) as gcd:
            with b.inside(Block([Value(Type(I32)), Value(Type(I32))])) as step:
                rest = b.emit(ops.REM, *step.params)
                step.results = [b.apply(ops.NE, rest, 0), step.params[1], rest]
            gcd.results = b.op(ops.WHILE, [b.const(True, BOOL), *gcd.params], [step])[:1]
        case.output(b.op(op, [tile], [gcd], axis=axis)[0])
    case.check(machine)


@every_type_and_machine(dtype for dtype in DTYPES.values() if dtype is not BOOL)
def test_dot(dtype, machine, rng):
    case = Case()
    total = (F64 if dtype is F64 else F32) if dtype.is_float else I64 if dtype.bits == 64 else I32
    for batch, m, k, n in [((), 13, 7, 83), ((2,), 1, 6, 3), ((), 5, 1, 1)]:
        x, y = (case.input(small(rng, dtype, (*batch, *s)), dtype) for s in ((m, k), (k, n)))
        start = case.input(small(rng, total, (*batch, m, n)), total)
        case.output(case.b.emit(ops.DOT, x, y, start, precision="ieee"))
    row, turned = (case.input(small(rng, dtype, (rows, 37)), dtype) for rows in (1, 5))
    start = case.input(small(rng, total, (1, 5)), total)
    case.output(case.b.emit(ops.DOT, row, case.b.permute(turned, (1, 0)), start, precision="ieee"))
    # A CPU sums short products of integers as floats.
    for depth in (258, 259, 1024, 1027) if dtype.is_integer and machine not in GPUS else ():
        extreme = max(dtype.limits, key=lambda limit: (limit % 2, abs(limit)))
        x, y = (
            case.input(np.full(s, extreme, dtype.numpy), dtype) for s in ((2, depth), (depth, 2))
        )
        case.output(case.b.emit(ops.DOT, x, y, case.b.const(1, total, (2, 2)), precision="ieee"))
    case.check(machine)


@pytest.mark.parametrize("name", ["i8", "bf16", "f32", "i64"])
def test_small_steps_touch_nothing_beyond_their_last_lane(name, machine, rng):
    case, dtype, count = Case(), DTYPES[name], 75
    b = case.b
    for step, length in itertools.product((-3, -1, 2, 3, 4), (64, 70)):
        array = rng.integers(100, size=abs(step) * (length - 1) + 1).astype(dtype.numpy)
        places = b.apply(
            ops.ADD, b.apply(ops.MUL, b.iota(count), step), (step < 0) * (array.size - 1)
        )
        source, target = (
            b.apply(ops.OFFSET, unbroadcast(case.pointers(array, dtype)[0].op.args[0]), places)
            for _ in range(2)
        )
        case.checks.append((len(case.arrays) - 1, ops.STORE, assert_same_bits))
        mask = b.apply(ops.LT, b.iota(count), length)
        loaded = b.emit(ops.LOAD, source, mask, b.const(7, dtype, (count,)))
        b.op(ops.STORE, [target, mask, b.apply(ops.ADD, loaded, loaded)])
        case.output(loaded)
    case.check(machine)


def test_one_address_for_all_lanes_is_not_read_under_a_false_mask():
    body = "c = arange(64)\nstore(y + c, load(x + (c * 0 + pitch), mask=c < n, other=5.0))"
    x, y = guarded(np.ones(4, np.float32)), np.zeros(64, np.float32)
    launch = Compilation("cpu", {"tile": lowered(body)}).executable.launch
    launch((1, 1, 1), arguments(x, y, np.zeros(1, np.int32), 0, 4))
    assert set(y) == {5}


@every_type_and_machine(DTYPES.values(), ["cpu"])
@pytest.mark.parametrize("density", [0.8, 1], ids=["lanes", "groups"])
def test_atomics(dtype, machine, density, rng):
    case, edges = Case(), edge_values(dtype)
    if machine in GPUS and dtype is F32:  # the hardware's sum flushes subnormals
        edges = edges[~((edges != 0) & (np.abs(edges) < np.finfo(np.float32).tiny))]
    old, new = np.array(list(itertools.product(edges, edges)), dtype.numpy).T
    b, values = case.b, case.input(np.ascontiguousarray(new), dtype)
    mask = case.input(rng.random(old.size) < density, BOOL)
    attempts = [(ops.ATOMIC, [values], {"update": update}) for update in ops.ATOMIC_UPDATES]
    for kind, args, attrs in [
        *attempts,
        (ops.ATOMIC_CAS, [values, b.const(1, dtype, new.shape)], {}),
    ]:
        pointers, _ = case.pointers(np.ascontiguousarray(old), dtype)
        case.checks.append((len(case.arrays) - 1, kind, assert_same_bits))
        try:
            case.output(b.emit(kind, pointers, mask, *args, order="acq_rel", scope="gpu", **attrs))
        except InvalidIR:
            assert dtype.is_float or dtype is BOOL
    b.op(ops.BARRIER)
    case.check(machine)


@pytest.mark.parametrize("name", ["i8", "u8", "i32", "i64", "u64"])
@every_back_end
def test_loops_count_as_range_does_at_the_limits_of_their_type(name, target):
    function = kernel(
        f"%out: *{name}, %start: {name}, %stop: {name}, %step: {name}",
        f"""%yes: bool = const type=bool value=true
        %one: i32 = const type=i32 value=1
        %end: *{name} = for %start, %stop, %step, %out (%i: {name}, %p: *{name}) {{
            store %p, %yes, %i
            %q: *{name} = offset %p, %one
            yield %q
        }}""",
    )
    launch, (low, high) = (
        Compilation(target, {"tile": function}).executable.launch,
        DTYPES[name].limits,
    )
    ranges = [(high - 5, high, 2), (low, high, high), (3, 9, 0), (9, 3, 1), (low, low + 1, 7)]
    for bounds in ranges + [(low + 5, low, -2), (high, low, low), (3, 9, -1)] * (low < 0):
        out, expected = (
            np.full(8, 42, DTYPES[name].numpy),
            list(range(*bounds)) if bounds[2] else [],
        )
        launch((1, 1, 1), arguments(out, *bounds))
        assert out.tolist() == expected + [42] * (8 - len(expected))


@every_back_end
def test_programs_know_their_place_and_print_it(target, capsys):
    queries = itertools.product(("program_id", "num_programs"), range(3))
    lines = [f"%{name}{axis}: i32 = {name} axis={axis}" for name, axis in queries]
    names = ", ".join(line.partition(":")[0] for line in lines)
    lines += ["%t: i32[6] = iota size=6", "%m: i32[2, 3] = reshape %t shape=[2, 3]"]
    function = kernel(
        "", "\n".join([*lines, f'print {names}, %m hex=false prefix="at \\"\\u00e9"'])
    )
    printed = []
    for each in (target, "interpreter"):
        Compilation(each, {"tile": function}).executable.launch((2, 3, 2), [])
        printed.append(sorted(capsys.readouterr().out.splitlines()))
    assert printed[0] == printed[1]
    assert 'program (1, 2, 0): at "é 1 2 0 2 3 2 [[0, 1, 2],' in printed[0]


@every_back_end
def test_a_failed_assertion_names_its_program_and_place(target):
    function = kernel(
        "%bad: i32",
        """%row: i32 = program_id axis=1
        %fine: bool = ne %row, %bad
        assert %fine message="a \\"bad\\" row\"""",
    )
    launch = Compilation(target, {"tile": function}).executable.launch
    launch((1, 50, 1), [50])
    with pytest.raises(
        KernelError, match=r'program \(0, 7, 0\): a "bad" row\n.*test.ir:5:9\n5 \| +assert'
    ):
        launch((1, 50, 1), [7])
