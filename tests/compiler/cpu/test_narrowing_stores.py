"""AVX-512 can narrow lanes as it stores them. Its code is read, so any host can check it."""

import re

import pytest

from support.ir_text import kernel
from tilery_compiler.driver import Compilation
from tilery_compiler.ir.types import DTYPES
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.emitter import Emitter
from tilery_compiler.targets.cpu.machine import machine_for

_BYTES = {
    **dict.fromkeys(("movb", "vpextrb"), 1),
    **dict.fromkeys(("movw", "vpextrw"), 2),
    **dict.fromkeys(("movl", "vmovd", "vmovss", "vpextrd", "vextractps"), 4),
}
_PAIRS = [("f32", "i8"), ("f32", "bf16"), ("f32", "f8e4m3"), ("i16", "u8"), ("i64", "i32")]


def stores(code):
    """The instructions that store a vector's lanes off the stack, and whether each has a mask."""
    found = re.findall(r"^\s+(v\w+)\s.*, -?\d*\((?!%r[sb]p).*\)( \{%k\d\})?$", code, re.M)
    assert found
    return found


@pytest.mark.parametrize("lanes", [2, 4, 16])
@pytest.mark.parametrize(("source", "target"), _PAIRS)
def test_one_live_lane_writes_one_element(source, target, lanes):
    body = f"""
        %i = iota size={lanes}
        %zero = const type=i32 value=0
        %zeros = broadcast %zero shape=[{lanes}]
        %all = le %zeros, %i
        %first = le %i, %zeros
        %xs = broadcast %x shape=[{lanes}]
        %ys = broadcast %y shape=[{lanes}]
        %from = offset %xs, %i
        %to = offset %ys, %i
        %other = cast %zeros to={source}
        %wide = load %from, %all, %other
        %square = mul %wide, %wide
        %narrow = cast %square to={target}
        store %to, %first, %narrow"""
    function = kernel(f"%x: *{source} distinct=true, %y: *{target} distinct=true", body)
    code = Compilation("cpu:x86-64-v4", {"tile": function}).artifact("asm")
    for name, mask in stores(code):
        assert mask or _BYTES.get(name) == DTYPES[target].size, name


@pytest.mark.parametrize(("wide", "narrow"), [(32, 8), (16, 8), (32, 16)])
def test_one_lane_blended_into_memory_leaves_its_neighbours(wide, narrow):
    machine = machine_for("x86-64-v4")
    e = Emitter(machine.features)
    x, y = e.named("%x", "ptr"), e.named("%y", "ptr")
    is_first = e.vector(range(16), "i32") < 1
    new = e.load(x, f"i{wide}", 16).to("trunc", f"i{narrow}")
    e.store(y, e.select(is_first, new, e.load(y, f"i{narrow}", 16)))
    code = jit.assembly(e.finish("define void @f(ptr %x, ptr %y)", "ret void"), machine.processor)
    for name, mask in stores(code):
        assert mask or name in ("vmovups", "vmovdqu") or _BYTES.get(name) == narrow // 8, name


@pytest.mark.parametrize(("bits", "lanes"), [(8, 3), (8, 6), (16, 3)])
def test_a_masked_store_need_not_fill_whole_words(bits, lanes):
    machine = machine_for("x86-64-v4")
    e = Emitter(machine.features)
    x, y = e.named("%x", "ptr"), e.named("%y", "ptr")
    values = e.load(x, f"i{bits}", lanes)
    e.masked_store(y, values, values < 0)
    code = jit.assembly(e.finish("define void @f(ptr %x, ptr %y)", "ret void"), machine.processor)
    assert all(mask for _, mask in stores(code))
