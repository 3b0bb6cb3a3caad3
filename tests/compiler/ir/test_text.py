import math
import random
import re
import struct
from pathlib import Path

import pytest

from support.ir_text import kernel
from tilery_compiler.diagnostics import CompileError, Source, Span
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import OP_DEFS, Block, Dialect, Function, OpDef, Promise
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.ir.printer import print_function
from tilery_compiler.ir.types import F64
from tilery_compiler.ir.verifier import verify
from tilery_compiler.targets.cpu import ops as cpu_ops

# Saved files look like this, so it must stay readable: add cases rather than edit it.
VERSION_1 = r"""tilery-ir 1
source 0 "main.tile"
source 1 "lib/\u00e9 \"x\".tile"

kernel sample(
    %x: *f32 distinct=true multiple_of=16,
    %n: i64 high=100 low=0,
    %"x.stride": u8,
) {
    %on: bool = const type=bool value=true @0:2:5+4
    %0: f32 = const type=f32 value=-inf @0:3:5+4
    %1: i64 = const type=i64 value=-1 @0:3:5+4
    %v: f32 = load %x, %on, %0 volatile=true @0:4:9+7
    %v.1: f32 = for %n, %1, %1, %v @0:5:5+3 (%i: i64, %v.2: f32) {
        %2: f32 = call name="twice" @0:6:9+8 {
            %3: f32 = add %v.2, %v.2 exact=true @1:2:12+5 @0:6:9+8
            yield %3
        }
        yield %2
    }
    %4: f32[2, 3] = broadcast %v.1 shape=[2, 3] @0:8:1+1
    %5: f32[3], %6: f32[3] = reduce %4, %4 axis=0 @0:8:1+1 (%7: f32, %8: f32, %9: f32, %10: f32) {
        yield %7, %10
    }
    %11: *u8 = bitcast %x to=*u8 @0:9:1+1
    %12: bool = while %on, %on @0:10:1+5 (%13: bool) {
        %14: bool = not %13 @0:11:1+1
        yield %14, %13
    }
    if %12 @0:12:5+2 {
        print %5, %"x.stride" hex=false prefix="a # \n}" @0:13:9+5
    } {
    }
    barrier @0:14:1+1
}
"""


def parse(text):
    return parse_function(Source("test.ir", text))


def test_saved_text_prints_back_as_it_was():
    function = parse(VERSION_1)
    verify(function)
    assert print_function(function) == VERSION_1.replace("tilery-ir 1", "tilery-ir 2")


def test_version_1_may_hold_attributes_that_mean_nothing():
    loose = VERSION_1.replace("volatile=true", 'volatile=1 note="mine" widths=3')
    assert print_function(parse(loose)) == print_function(parse(VERSION_1))
    with pytest.raises(CompileError, match="`volatile` cannot be 1"):
        parse(loose.replace("tilery-ir 1", "tilery-ir 2"))


def test_the_manual_shows_valid_text_and_every_op():
    manual = (Path(__file__).parents[3] / "docs/internals/ir.md").read_text(encoding="utf-8")
    example = manual.split("```\n")[1]
    assert print_function(parse(example)) == example
    listed = set(re.findall(r"`(\w+)`", manual.partition("<!--ops-->")[2]))
    assert {kind.name for kind in vars(ops).values() if isinstance(kind, OpDef)} <= listed


def test_names_promises_and_positions_are_read():
    function = parse(VERSION_1)
    x, n, stride = function.params
    assert function.promises == {x: Promise(16, distinct=True), n: Promise(low=0, high=100)}
    assert stride.name == "x.stride"
    (add,) = (op for op in function.body.walk() if op.kind is ops.ADD)
    assert (add.args[0].name, add.result.name) == ("v", None)
    caller = Span(Source("main.tile"), 6, 9, 8)
    assert add.span == Span(Source('lib/é "x".tile'), 2, 12, 5, caller)


def test_twins_print_alike_without_debug_info():
    one = kernel("%a: f32", "%b = neg %a")
    other = kernel("%p: f32", "\n# a comment\n  %q: f32 = neg %p  # another\r")
    expected = "tilery-ir 2\n\nkernel k(\n    %0: f32,\n) {\n    %1: f32 = neg %0\n}\n"
    assert print_function(one, debug_info=False) == expected
    assert print_function(other, debug_info=False) == expected


def test_a_back_ends_own_ops_can_be_read():
    body = """%ps = broadcast %p shape=[4]
    %sure = broadcast %on shape=[1]
    %start = broadcast %p shape=[1]
    %hinted = cpu.contiguous %ps, %sure, %start"""
    function = kernel("%p: *f32, %on: bool", body, cpu_ops.DIALECT)
    assert function.body.ops[-1].kind is cpu_ops.CONTIGUOUS
    with pytest.raises(CompileError, match="wrong-stage"):
        parse(print_function(function))


def test_an_op_without_a_position_points_into_the_text():
    (op,) = kernel("%a: f32", "%b = neg %a").body.ops
    assert (str(op.span), op.span.length) == ("test.ir:3:6", 3)


def test_floats_keep_every_bit():
    rng = random.Random(0)
    numbers = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 5e-324, 1e22, 1e-7]
    numbers += struct.unpack("2000d", rng.randbytes(16000))
    numbers += struct.unpack(">d", bytes.fromhex("7ff8000000000123"))
    function = Function("k", Block())
    b = Builder(function.body, Span(Source("a"), 1, 1))
    for number in numbers:
        b.const(number, F64)
    read = [op.attrs["value"] for op in parse(print_function(function)).body.ops]
    assert [struct.pack("d", x) for x in read] == [struct.pack("d", x) for x in numbers]


@pytest.mark.parametrize(
    "text",
    ["nan", "inf", "info", "yield", "0", "a.1", 'q"\\', "a\nb\r\0", "größe", "😀", "\udc80", "# %"],
    ids=ascii,
)
def test_any_text_can_be_a_name_or_a_string(text):
    function = kernel("%a: bool, %b: bool", 'assert %a message=""')
    (op,) = function.body.ops
    function.name = function.params[0].name = function.params[1].name = op.attrs["message"] = text
    op.span = Span(Source(text), 1, 1)
    read = parse(print_function(function))
    (op,) = read.body.ops
    names = {read.name, op.attrs["message"], op.span.source.name, *(p.name for p in read.params)}
    assert names == {text}
    assert op.args == read.params[:1]


@pytest.mark.parametrize(
    ("old", "new", "code", "place", "message"),
    [
        ("tilery-ir 1", "", "ir-syntax", "2:1", "expected `tilery-ir`"),
        ("tilery-ir 1", "tilery-ir 3", "ir-version", "1:11", "version 3"),
        ("source 1", "source 0", "ir-syntax", "3:8", "declared twice"),
        ("@0:2:5", "@2:2:5", "ir-syntax", "10:44", "source 2 is not declared"),
        ("u00e9", "u0", "ir-syntax", "3:10", "malformed"),
        ("high=100", "high=-1", "ir-invalid", "7:5", "cannot hold"),
        ("high=100", "high=1.5", "ir-syntax", "7:5", "not a valid promise"),
        ("high=100", "low=1", "ir-syntax", "7:19", "given twice"),
        (": u8,", ": u8[2],", "ir-invalid", "8:5", "only scalars"),
        (": u8,", ",", "ir-syntax", "8:16", "expected `:` and a type"),
        (": u8,", ": u88,", "ir-syntax", "8:18", "did you mean `u8`"),
        ("= load", "= lod", "ir-syntax", "13:15", "did you mean `load`"),
        ("%v: f32", "%v: f64", "ir-invalid", "13:15", "gives [f32], not [f64]"),
        ("%v: f32 = ", "", "ir-invalid", "13:5", "gives 1 results, not 0"),
        ("%v: f32", "%on: f32", "ir-invalid", "13:5", "defined twice"),
        ("yield %2", "yield %3", "ir-invalid", "19:15", "`%3` is not in scope"),
        ("add %v.2, %v.2", "add %v.2, %i", "ir-invalid", "16:23", "operands differ in type"),
        ("value=-inf", "value=0.1", "ir-invalid", "11:15", "holds 0.10000000149011612"),
        ("value=-inf", "value=nan:0x" + "0" * 16, "ir-syntax", "11:36", "bits of a NaN"),
        ("value=-1", "value=" + "9" * 5000, "ir-syntax", "12:36", "expected a number"),
        ("barrier", "%big = iota size=99999999", "limit", "34:5", "67,108,864 lanes"),
        ("axis=0", "axis=false", "ir-invalid", "22:30", "lacks a valid `axis`"),
        ("    barrier @0:14:1+1\n}", "yield %v\n}", "ir-syntax", "34:1", "expected `}`"),
        ("1+1\n}\n", "1+1\n", "ir-syntax", "34:22", "the end of the text"),
        ("1+1\n}\n", "1+1\n}\n}", "ir-syntax", "36:1", "expected the end of the text"),
        ("barrier", "barrier" + " @0:1:1+1" * 999, "limit", "34:1822", "200 callers"),
        ("barrier", 'call name="" {\n' * 999, "limit", "234:14", "200 deep"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_are_shown_at_their_place(old, new, code, place, message):
    with pytest.raises(CompileError, match=re.escape(message)) as caught:
        parse(VERSION_1.replace(old, new, 1))
    diagnostic = caught.value.diagnostic
    assert (diagnostic.code, str(diagnostic.span)) == (code, f"test.ir:{place}")


def test_mutated_text_is_read_or_refused():
    rng, pieces = random.Random(0), re.findall(r"[%@]?[\w.]+|\s+|.", VERSION_1)
    replacements = [*pieces, "", "[]", "1e999", "9" * 20, "\0", "٣", *OP_DEFS]
    outcomes = set()
    for _ in range(1500):
        mutated = list(pieces)
        mutated[rng.randrange(len(pieces))] = rng.choice(replacements)
        try:
            function = parse("".join(mutated))
        except CompileError as error:
            assert "--> test.ir:" in str(error)
            outcomes.add(error.diagnostic.code)
        else:
            verify(function)
            text = print_function(function)
            assert print_function(parse(text)) == text
            outcomes.add("read")
    assert outcomes >= {"read", "ir-syntax", "ir-invalid"}


def test_no_typing_rule_trips_over_odd_operands_or_attributes():
    rng = random.Random(0)
    prelude = "%t = iota size=4\n%m = reshape %t shape=[2, 2]\n"
    literals = ["0", "1", "-1", "1.0", "true", '"add"', "f32", "*i8", "[]", "[0]", "[1, 0]", "[4]"]
    regions = ["", "", "", "{\n}", "{\n} {\n}", "(%z: i32) {\nyield %z\n}"]
    accepted = 0
    for name, kind in list(OP_DEFS.items()) * 40:
        args = ", ".join(rng.choices(["%p", "%i", "%b", "%t", "%m"], k=rng.randrange(4)))
        attrs = " ".join(f"{key}={rng.choice(literals)}" for key in kind.attributes)
        line = f"%r = {name} {args} {attrs} {rng.choice(regions)}"
        try:
            verify(
                kernel("%p: *i32, %i: i32, %b: bool", prelude + line, Dialect(name.split(".")[0]))
            )
            accepted += 1
        except CompileError as error:
            assert error.diagnostic.code == "ir-invalid"
    assert accepted > 20
