import random
import re

import numpy as np
import pytest

from support.tile_kernels import lowered, python_cell, run
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.ir import ops


class RandomProgram:
    """Nested branches, loops and exits, as lines that are `.tile` once blocks get their braces."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0
        self.lines = ["a = n", "b = 1", *self.block(3, in_loop=False), "return a * 1000 + b"]

    def block(self, depth, in_loop):
        count = self.random.randint(1, 3)
        return [line for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        pick, number = self.random.choice, self.random.randint(2, 5)
        target, other = self.random.sample("ab", 2)

        def nested(header, is_loop, *first):
            lines = [*first, *self.block(depth - 1, in_loop or is_loop)]
            return [f"{header}:", *(f"  {line}" for line in lines)]

        kind = pick(["set", "exit", *["if", "if", "else", "for", "while"] * bool(depth)])
        test = f"if ({target} + {other}) % {number} {pick(['==', '>'])} 1"
        self.loops += 1
        index = f"i{self.loops}"
        if kind == "if":
            return nested(test, False)
        if kind == "else":
            return nested(test, False) + nested("else", False)
        if kind == "for":
            over = pick(["range(n % 4)", "range(5, 0, -2)", "range(3, 0, n % 2 - 2)", "UNROLL(2)"])
            return nested(f"for {index} in {over}", True, f"b = (b + {index}) % 89")
        if kind == "while":
            return [f"{index} = 0", *nested(f"while {index} < {number}", True, f"{index} += 2")]
        if kind == "exit" and depth < 3:
            return [pick([f"return {target}", "return 7", *["break", "continue"] * 2 * in_loop])]
        return [f"{target} = ({target} * {number} + {other}) % 97"]

    def python(self, unroll):
        body = "".join(f"  {line}\n" for line in self.lines)
        return f"def f(n):\n{body}".replace("UNROLL", unroll)

    def tile(self):
        text, depth = "", 0
        for line in [*self.python("static_range").replace("def", "fn").splitlines(), ""]:
            indent = (len(line) - len(line.lstrip())) // 2
            text += "}\n" * (depth - indent) + line.replace(":", " {") + "\n"
            depth = indent
        return text


@pytest.mark.parametrize("seed", range(80))
def test_random_control_flow_does_what_python_does(seed):
    program, out = RandomProgram(seed), np.zeros(12, np.int32)
    expected = list(map(python_cell(program.python("range"))["f"], range(12)))
    if seed % 2:
        launcher = "kernel k(p: *i32) {\n n = i32(program_id(0))\n store(p + n, f(n))\n}"
        kernel = program.tile() + launcher
    else:
        launcher = "@jit\ndef k(p):\n  n = tl.program_id(0)\n  tl.store(p + n, f(n))"
        kernel = python_cell(f"@jit\n{program.python('tl.static_range')}{launcher}")["k"]
    run(kernel, (12,), p=out)
    assert out.tolist() == expected


def result_of(body, n=0, helpers="", **constants):
    out = np.zeros((), np.int64)
    names = "".join(f", const {name}" for name in constants)
    kernel = f"{helpers}\nkernel k(out y: i64[], n: i64{names}) {{\n{body}\n}}"
    run(kernel, y=out, n=np.int64(n), **constants)
    return out.item()


def test_an_early_return_needs_no_flag():
    text = "kernel k(p: *i32, n: i32) {\n if n < 0 { return }\n store(p, n)\n}"
    function, _ = lowered(text, p=np.zeros(1, np.int32), n=np.int32(0))
    (branch,) = (op for op in function.body.walk() if op.kind is ops.IF)
    assert not branch.results
    assert branch.regions[1].ops[-1].kind is ops.STORE


def test_a_long_run_of_exits_does_not_nest():
    body = "for i in static_range(300) {\n if n == i { return }\n y[] = i }"
    assert result_of(body, 250) == 249
    assert result_of(body.replace("return", "break"), 250) == 249


def test_a_literal_widens_to_what_a_loop_or_branch_assigns():
    nested = "s = 0\nfor i in range(2) { for j in range(3) { if j > 0 { s += n } } }\ny[] = s"
    assert result_of(nested, 2**40) == 4 * 2**40
    assert result_of("s = 0\ns += 1\nwhile s < n { s += n }\ny[] = s", 2**40) == 2**40 + 1
    assert result_of("s = n\nif n < 0 { s = -1 }\ny[] = s", -5) == -1


@pytest.mark.parametrize("stop", ["", "if i == 12345 { break }"])
@pytest.mark.parametrize(
    "bounds", [(5, -1, -2), (0, 7, 3), (3, 3, 1), (2**63 - 4, 2**63 - 1, 2), (1, 5, -1), (0, 5, 0)]
)
def test_a_loop_visits_pythons_range_for_any_run_time_step(bounds, stop):
    start, end, step = bounds
    body = f"s = 0\nfor i in range({start}, {end}, n) {{\n{stop}\ns += i % 8 + 100 }}\ny[] = s"
    visited = range(*bounds) if step else ()
    assert result_of(body, step) == sum(i % 8 + 100 for i in visited)


def test_a_constant_argument_may_vary_in_a_loop():
    helper = "fn doubled(x, times) {\n while times > 0 {\n x *= 2\n times -= 1 }\n return x }"
    assert result_of("y[] = doubled(n, 3) + doubled(1, 0)", 5, helper) == 41


def test_an_endless_loop_ends_by_returning():
    helper = "fn root(n) {\n r = 0\n while true {\n if r * r >= n { return r, n }\n r += 1 } }"
    assert result_of("a, b = root(n)\ny[] = a * 100 + b", 50, helper) == 850


def test_the_condition_is_not_tested_again_after_a_break():
    counter = np.zeros(1, np.int32)
    run("kernel k(p: *i32) { while atomic_add(p, 1) < 9 { if load(p) == 3 { break } } }", p=counter)
    assert counter[0] == 3


def test_only_the_branch_taken_is_compiled():
    body = "if FLAG { y[] = nonsense(1) } else if not FLAG and n > 0 { y[] = 2 }"
    assert result_of(body, 1, FLAG=False) == 2


def test_constants_follow_python_and_variables_do_not():
    assert result_of("const a = -7\nb = -7\ny[] = a // 2 * 10 + b // 2") == -43


def test_helpers_take_defaults_keywords_and_helpers_and_may_recurse():
    helpers = """
        const BASE = 2 + 1
        fn power(x, e = BASE) { if e == 0 { return 1 }
            return x * power(x, e = e - 1) }
        fn twice(fn, x) { return fn(fn(x)) }"""
    assert result_of("y[] = twice(power, n)", 2, helpers) == 512


def test_a_loop_carries_only_what_it_changes():
    text = """kernel k(p: *f32, q: *f32, const STEP) {
        for i in range(4) {
            p += 1
            if STEP { q += 1 }
            store(q, load(p))
        } }"""
    memory = np.zeros(8, np.float32)
    function, _ = lowered(text, p=memory, q=memory, STEP=False)
    assert [result.name for result in function.body.ops[-1].results] == ["p"]


def test_assert_is_checked_in_every_lane():
    body = 'assert arange(4) < n, "too short"\ny[] = 1'
    assert result_of(body, 4) == 1
    with pytest.raises(KernelError, match="too short"):
        result_of(body, 3)
    with pytest.raises(KernelError, match=re.escape("1 > 2")):
        result_of("if n > 0 { assert 1 > 2 }", 1)
