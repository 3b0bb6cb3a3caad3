import itertools
import mmap
import re

import numpy as np
import pytest

from support.ir_text import arguments, kernel
from support.numbers import assert_same_bits
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.ir.types import DTYPES
from tilery_compiler.targets.interpreter import Interpreter, InterpreterTarget


def launch(function, *values, grid=(1, 1, 1)):
    InterpreterTarget("interpreter").load(function).launch(grid, arguments(*values))


def values_seen(function, *values, grid=(1, 1, 1)):
    """Each named result's values, in the order in which they were computed."""
    seen = {}

    def observe(program, op):
        for result in op.results:
            array = program.values[result]
            assert (array.dtype, array.shape) == (result.element.numpy, result.shape)
            seen.setdefault(result.name, []).append(array.tolist())

    Interpreter(function, observe).launch(grid, arguments(*values))
    return seen


def pointers(name, count):
    """Defines `%NAMEs`, which point at the first elements of `%NAME`, and `%NAME_on`, all true."""
    return f"""
    %{name}_i = iota size={count}
    %{name}_b = broadcast %{name} shape=[{count}]
    %{name}s = offset %{name}_b, %{name}_i
    %{name}_on = eq %{name}_i, %{name}_i
    """


def loaded(name, dtype, count):
    """Also defines `%NAME_v`, those elements."""
    return f"""{pointers(name, count)}
    %{name}_z = cast %{name}_i to={dtype}
    %{name}_v = load %{name}s, %{name}_on, %{name}_z
    """


def test_every_program_runs_once():
    body = "%x = program_id axis=0\n%y = program_id axis=1\n%z = program_id axis=2\n"
    function = kernel("", body + "%n = num_programs axis=1")
    seen = values_seen(function, grid=(2, 3, 4))
    places = sorted(zip(seen["x"], seen["y"], seen["z"], strict=True))
    assert places == list(itertools.product(range(2), range(3), range(4)))
    assert set(seen["n"]) == {3}
    assert values_seen(function, grid=(2**31 - 1, 0, 5)) == {}


@pytest.mark.parametrize(
    ("bounds", "indices"),
    [((0, 5, 2), [0, 2, 4]), ((3, 0, -2), [3, 1]), ((0, 5, 0), []), ((0, 127, 100), [0, 100])],
)
def test_for(bounds, indices):
    body = """%sum = for %a, %b, %c, %c (%i: i8, %s: i8) {
        %next = add %s, %i
        yield %next
    }"""
    seen = values_seen(kernel("%a: i8, %b: i8, %c: i8", body), *bounds)
    assert len(seen.get("next", [])) == len(indices)
    assert seen["sum"] == [DTYPES["i8"].wrap(bounds[2] + sum(indices))]


@pytest.mark.parametrize(("a", "b", "gcd"), [(84, 60, 12), (7, 0, 7)])
def test_while_swaps_what_it_carries(a, b, gcd):
    body = """%zero = const type=i32 value=0
    %go = ne %b, %zero
    %gcd, %last = while %go, %a, %b (%x: i32, %y: i32) {
        %r = rem %x, %y
        %more = ne %r, %zero
        yield %more, %y, %r
    }"""
    assert values_seen(kernel("%a: i32, %b: i32", body), a, b)["gcd"] == [gcd]


def test_assert_and_print(capsys, monkeypatch):
    monkeypatch.setenv("TILERY_SEED", "none")
    body = """%id = program_id axis=0
    %ok = lt %id, %n
    assert %ok message="too far"
    print %id, %h prefix="at" hex=false"""
    with pytest.raises(KernelError, match=r"program \(2, 0, 0\): too far\n --> test.ir:5:5"):
        launch(kernel("%n: i32, %h: f16", body), 2, 0.5, grid=(4, 1, 1))
    assert capsys.readouterr().out == "program (0, 0, 0): at 0 0.5\nprogram (1, 0, 0): at 1 0.5\n"


# Composing affine maps is associative but not commutative, so it shows the order of lanes.
COMPOSE = "%m = mul %m1, %m2\n%t = mul %c1, %m2\n%c = add %t, %c2\n"
REGIONS = {
    "plain": COMPOSE + "yield %m, %c",
    "call and if": f"""%one = const type=i32 value=1
    %shifts = eq %m2, %one
    %m3, %c3 = if %shifts {{
        %sum = add %c1, %c2
        yield %m1, %sum
    }} {{
        %m4, %c4 = call name="compose" {{
            {COMPOSE} yield %m, %c
        }}
        yield %m4, %c4
    }}
    yield %m3, %c3""",
    "loop": """%zero = const type=i32 value=0
    %one = const type=i32 value=1
    %m = mul %m1, %m2
    %c = for %zero, %m2, %one, %c2 (%i: i32, %s: i32) {
        %next = add %s, %c1
        yield %next
    }
    yield %m, %c""",
}


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((11,), 0), ((3, 7), 1), ((6, 1, 2), 0)])
def test_reduce_and_scan(region, shape, axis, rng):
    m, c = rng.integers(1, 4, (2, *shape), np.int32)
    combine = f"axis={axis} (%m1: i32, %c1: i32, %m2: i32, %c2: i32) {{\n{REGIONS[region]}\n}}"
    body = f"""{loaded("p", "i32", m.size)} {loaded("q", "i32", m.size)}
    %ms = reshape %p_v shape={list(shape)}
    %cs = reshape %q_v shape={list(shape)}
    %0, %all = reduce %ms, %cs {combine}
    %1, %each = scan %ms, %cs {combine}"""
    seen = values_seen(kernel("%p: *i32, %q: *i32", body), m, c)
    steps = zip(np.moveaxis(m, axis, 0), np.moveaxis(c, axis, 0), strict=True)
    _, *expected = itertools.accumulate(steps, lambda x, step: x * step[0] + step[1], initial=0)
    assert seen["each"] == [np.stack(expected, axis).tolist()]
    assert seen["all"] == [expected[-1].tolist()]


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_masked_copy(dtype):
    body = f"""{pointers("x", 5)} {pointers("y", 5)}
    %ns = broadcast %n shape=[5]
    %mask = lt %x_i, %ns
    %other = cast %x_i to={dtype}
    %v = load %xs, %mask, %other
    store %xs, %mask, %other
    store %ys, %y_on, %v"""
    function = kernel(f"%x: *{dtype}, %y: *{dtype}, %n: i32", body)
    x, y = np.array([7, 0, 6]).astype(dtype.numpy), np.zeros(5, dtype.numpy)
    launch(function, x, y, 3)
    assert_same_bits(y, np.array([7, 0, 6, 3, 4]).astype(dtype.numpy))
    assert_same_bits(x, np.arange(3).astype(dtype.numpy))
    launch(function, x[:0], y, 0)
    assert_same_bits(y, np.arange(5).astype(dtype.numpy))


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (1, "lane [3], reaches element 4 of `x`, which spans elements 0 to 3"),
        (-1, "lane [0], reaches element -1 of `x`"),
        (2**50, f"lane [0], reaches element {2**50} of `x`"),
    ],
)
def test_a_store_outside_is_refused_even_if_another_argument_lies_there(shift, message):
    body = f"""{pointers("x", 4)}
    %shifts = broadcast %shift shape=[4]
    %moved = offset %xs, %shifts
    store %moved, %x_on, %x_i"""
    memory = np.zeros(12, np.int32)
    with pytest.raises(KernelError, match=re.escape(f"program (0, 0, 0), {message}")) as caught:
        launch(kernel("%x: *i32, %all: *i32, %shift: i64", body), memory[4:8], memory, shift)
    assert (caught.value.diagnostic.code, caught.value.diagnostic.span.line) == (
        "out-of-bounds",
        11,
    )
    assert not memory.any()


def test_a_cast_pointer_may_be_unaligned_but_not_overhang():
    body = """%on = const type=bool value=true
    %zero = const type=u16 value=0
    %moved = offset %x, %n
    %wide = bitcast %moved to=*u16
    %v = load %wide, %on, %zero"""
    function, x = kernel("%x: *u8, %n: i32", body), np.uint8([1, 2, 3])
    assert values_seen(function, x, 1)["v"] == [0x0302]
    with pytest.raises(KernelError, match="out-of-bounds"):
        launch(function, x, 2)


THROUGH_TABLE = f"""{loaded("t", "u64", 2)}
%ps = bitcast %t_v to=*i32
%v = load %ps, %t_on, %t_i
%twice = add %v, %v
store %ps, %t_on, %twice"""


def test_pointers_from_a_table_reach_arrays_that_are_not_arguments():
    small, large = np.int32([3]), np.full(2**20, 5, np.int32)
    table = np.uint64([small.ctypes.data, large.ctypes.data])
    launch(kernel("%t: *u64", THROUGH_TABLE), table)
    assert (small[0], large[0], large[1]) == (6, 10, 5)


@pytest.mark.parametrize("address", [0, 8, 2**63, 2**64 - 2])
def test_a_wild_address_is_an_error(address):
    good = np.int32([3])
    with pytest.raises(KernelError, match=rf"`load` .* lane \[1\], .* address {address:#x},"):
        launch(kernel("%t: *u64", THROUGH_TABLE), np.uint64([good.ctypes.data, address]))


def test_a_store_to_a_read_only_page_is_an_error():
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_READ), np.int32)
    with pytest.raises(KernelError, match="`store`"):
        launch(kernel("%t: *u64", THROUGH_TABLE), np.uint64([page.ctypes.data] * 2))


def atomic(dtype, memory, indices, values, line):
    """Runs `line` on the lanes whose index is not negative, and gives the old values."""
    count = len(indices)
    body = f"""{loaded("i", "i32", count)} {loaded("v", dtype, count)} {pointers("x", count)}
    %ps = offset %x_b, %i_v
    %zeros = sub %i_i, %i_i
    %mask = le %zeros, %i_v
    %old = {line} order="relaxed" scope="gpu" """
    function = kernel(f"%x: *{dtype}, %i: *i32, %v: *{dtype}", body)
    return values_seen(function, memory, np.int32(indices), np.array(values, memory.dtype))["old"][
        0
    ]


@pytest.mark.parametrize(
    ("update", "rule"),
    [
        ("add", int.__add__), ("min", min), ("max", max), ("exchange", lambda _, new: new),
        ("and", int.__and__), ("or", int.__or__), ("xor", int.__xor__),
    ],
)  # fmt: skip
def test_atomics_apply_every_lane_of_a_repeated_address(update, rule, rng):
    memory, indices = rng.integers(-99, 99, 4, np.int32), rng.integers(-1, 4, 30).tolist()
    values, cells, expected = rng.integers(-99, 99, 30).tolist(), memory.tolist(), []
    for index, value in zip(indices, values, strict=True):
        expected.append(cells[index] if index >= 0 else 0)
        if index >= 0:
            cells[index] = rule(cells[index], value)
    old = atomic("i32", memory, indices, values, f'atomic %ps, %mask, %v_v update="{update}"')
    assert (old, memory.tolist()) == (expected, cells)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ("max", [0.0, np.nan, 1, -2]),
        ("min", [-0.0, 1, -np.nan, -3]),
        ("add", [0, np.nan, np.nan, -5]),
    ],
)
def test_float_atomics(update, expected):
    memory, values = np.float16([-0.0, 1, 1, -2]), [0.0, np.nan, -np.nan, -3]
    atomic("f16", memory, range(4), values, f'atomic %ps, %mask, %v_v update="{update}"')
    assert_same_bits(memory, np.float16(expected))


def test_compare_and_swap_compares_bits():
    memory = np.float32([np.nan, -0.0, 5])
    values = [np.nan, 0.0, 5, 5, 2]
    old = atomic("f32", memory, [0, 1, 2, 2, 2], values, "atomic_cas %ps, %mask, %v_v, %v_z")
    assert old[2:] == [5, 2, 2]
    assert_same_bits(memory, np.float32([0, -0.0, 4]))
