"""The corners of `triton.language` that Python kernels use."""

import numpy as np
import pytest

import tilery
import tilery.language as tl
from support.tile_kernels import python_cell
from tilery import CompileError, KernelError


def kernel_of(body, helpers=""):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    head = "@tilery.jit\ndef kernel(out, n):\n    i = tl.arange(0, 4)\n"
    return python_cell(f"import tilery\n{helpers}\n{head}{lines}")["kernel"]


def values(body, helpers="", **options):
    out = np.zeros(4, np.float32)
    kernel_of(body, helpers)[(1,)](out, 3, **options)
    return out.tolist()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("(i and 7) + (not i)", [1, 7, 7, 7]),
        ("i * (1 if out else 0) + (not out)", [0, 1, 2, 3]),
        ("i or 7", [7, 1, 2, 3]),
        ("2.0 ** i + float(n) ** -1.0 * 3", [2, 3, 5, 9]),
        ("int(i * 0.75) + bool(i)", [0, 1, 2, 3]),
        ("(i * i)[n] + (i * i)[n - 5] + i[n + 1]", [13] * 4),
        ("(i[:, None] * 10 + i)[n - 1]", [20, 21, 22, 23]),
        ("(i[:, None] * 10 + i)[:, n]", [3, 13, 23, 33]),
        ("tl.math.pow(i * 1.0, 2) + tl.extra.cuda.libdevice.round(0.5)", [1, 2, 5, 10]),
        ("tl.standard._log2(32) + tl.core.get_int_dtype(8, True).int_bitwidth", [13] * 4),
        ("tl.associative_scan(i, 0, tl.standard._sum_combine)", [0, 1, 3, 6]),
        ("tl.load(out + i, i < 2, 5, '.cg', 'evict_last')", [0, 0, 5, 5]),
        ("tl.reshape(i[None, :], [4], True)", [0, 1, 2, 3]),
        ("tl.expect_zero(i, i < 1) + tl.target_info.is_cuda()", [0, 1, 2, 3]),
        ("tl.make_tensor_descriptor(out, [n], [1], [2]).shape[0].dtype == tl.int32", [1] * 4),
    ],
)
def test_expressions(expression, expected, target):
    assert values(f"tl.store(out + i, {expression})") == expected


def assembly(text, operand):
    return f"tl.inline_asm_elementwise('{text}', '=f,f', [{operand}], tl.float32, True, 1)"


@pytest.mark.parametrize("name", ["cos", "ex2", "lg2", "rcp", "rsqrt", "sin", "sqrt", "tanh"])
def test_an_approximate_instruction_stands_for_its_function(name):
    others = {"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "rsqrt": lambda x: x**-0.5}
    expected = (others.get(name) or getattr(np, name))(np.arange(4) + 0.3) * 1000
    call = assembly(f"{name}.approx.ftz.f32 $0, $1;", "i + 0.3")
    assert values(f"tl.store(out + i, {call} * 1000)") == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("tl.inline_asm_elementwise('', '=r,r', [i], tl.int32, False, 1)", "cannot hold assembly"),
        (
            f"tl.store(out + i, {assembly('sin.approx.f32 $0, $1; neg.f32 $0, $0;', 'i * 1.0')})",
            "cannot hold assembly",
        ),
        (assembly("sin.approx.f32 $0, $1;", "i"), "takes an f32 and gives one, not i32 and f32"),
        ("i.to(tl.float8e4b15)", "no value can have the type fp8e4b15"),
        ("out.to(tl.pointer_type(tl.float8e4b8))", "no value can have the type"),
        ("tl.zeros([2], tl.void)", "no value can have the type void"),
        ("tl.atomic_poll(out, 0, sem='release')", "`sem` cannot be"),
        ("tl.atomic_poll(out, 0, timeout_ns=-1)", "cannot be negative"),
        ("tl.multiple_of(i, [4, 4])", "needs 1 numbers"),
        ("tl.map_elementwise(lambda x: tl.store(out, x) or x, i)", "cannot use `store`"),
        ("[i].append(i)", r"items \+= \(item,\)"),
    ],
)
def test_refusals_name_the_line_and_the_cause(statement, message):
    with pytest.raises(CompileError, match=message) as caught:
        values(statement)
    assert statement in str(caught.value)


@pytest.mark.parametrize("claim", ["tl.assume(n > 3)", "tl.expect_zero(i, i < 2)"])
def test_claims_are_checked_only_in_debug_mode(claim, target):
    assert values(f"{claim}\ntl.store(out + i, 1)") == [1] * 4
    with pytest.raises(KernelError):
        values(claim, debug=True)


def test_a_static_assert_about_an_argument_is_checked_at_the_launch(target):
    assert values("tl.static_assert(n == 3)\ntl.store(out + i, 1)") == [1] * 4
    with pytest.raises(KernelError, match="contiguous"):
        values("tl.static_assert(n == 1, 'it must be contiguous')")


def test_false_hints_change_nothing_on_the_cpu(target):
    body = "j = tl.max_contiguous(tl.multiple_of((i + tl.multiple_of(n, 16)) % 4, 4), 4)\n"
    assert values(body + "tl.store(out + j, i, mask=j < 3)") == [1, 2, 3, 0]


def test_a_wrapper_of_a_libdevice_symbol(target):
    helper = """
@tl.core.extern
def cube_root(x, _semantic=None):
    table = {(tl.core.dtype("fp32"),): ("__nv_cbrtf", tl.core.dtype("fp32"))}
    return tl.core.extern_elementwise("", "", [x], table, is_pure=True, _semantic=_semantic)
"""
    assert values("tl.store(out + i, cube_root(i * i * i * 1.0))", helper) == [0, 1, 2, 3]


def test_a_users_builtin_gets_numbers_as_constexprs(target):
    helper = """
@tl.core.builtin
def padded(x, size, _semantic=None):
    return tl.cat(x[: size.value], tl.zeros([4 - size], x.dtype, _semantic=_semantic))
"""
    assert values("tl.store(out + i, padded(i + 1, 3))", helper) == [1, 2, 3, 0]


def test_polling_waits_for_each_lane(target):
    @tilery.jit
    def kernel(flags, seen):
        i = tl.arange(0, 3)
        tl.store(seen + i, tl.atomic_poll(flags + i, 1, timeout_ns=100))
        tl.store(seen + 3, (flags + 2).atomic_poll(1))

    seen = np.zeros(4, bool)
    kernel[(1,)](np.int32([1, 0, 1]), seen)
    assert seen.tolist() == [True, False, True, True]


def test_mapped_functions_loop_and_load_lane_by_lane(target):
    @tilery.jit
    def collatz_steps(x):
        steps = 0
        if x > 0:  # The loop would never end for 0.
            while x != 1:
                x = x // 2 if x % 2 == 0 else 3 * x + 1
                steps += 1
        return steps

    @tilery.jit
    def kernel(x, steps, sums, COUNT: tl.constexpr):
        def sum_before(stop):
            total = 0
            for place in range(min(stop, COUNT)):
                total += tl.load(x + place)
            return total

        i = tl.arange(0, COUNT)
        tl.store(steps + i, tl.map_elementwise(collatz_steps, tl.load(x + i)))
        tl.store(sums + i, tl.map_elementwise(sum_before, tl.load(x + i)))

    steps, sums = np.zeros((2, 5), np.int32)
    kernel[(1,)](np.int32([1, 0, 6, 27, 2]), steps, sums, 5)
    assert (steps.tolist(), sums.tolist()) == ([0, 0, 8, 111, 1], [1, 0, 36, 36, 1])


def test_types_that_only_have_names_answer_queries():
    assert tl.float8e4b8.is_fp8() and tl.float8e4b8.exponent_bias == 8
    assert tl.void.is_void() and not tl.void.is_int()
    assert tl.str_to_ty("*i1") == tl.pointer_type(tl.int1)
    assert [tl.dtype(name).int_bitwidth for name in tl.dtype.UINT_TYPES] == [1, 8, 16, 32, 64]


def test_an_argument_of_a_vendors_type_is_refused():
    with pytest.raises(tilery.TileryError, match="e4b15"):
        kernel_of("pass")[(1,)](tilery.reinterpret(np.zeros(4, np.int8), tl.float8e4b15), 3)
