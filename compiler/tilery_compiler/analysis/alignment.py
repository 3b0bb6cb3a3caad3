"""How many neighbouring lanes can be moved by one aligned access, whatever the launch.

`access.py` describes whole lines of a tile, under guards that are tested at run time. A GPU thread
holds only a few neighbours and cannot afford the test. It needs none: an offset that counts up from
a multiple of 4 cannot wrap within 4 lanes, and `offset < n` is the same for them all if 4 divides
`n`. So this asks, of every *group* of `width` lanes along an axis, what the range analysis proves.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilery_compiler.analysis.linear import DEPTH, Factor, Index, Linear, LinearAnalysis
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import Pointer

#: Stands for the factors of two in 0.
_MOST = 2**64


class Group(NamedTuple):
    """Each lane of a group is the one before it plus `step`, wrapping. Pointers count bytes."""

    step: int
    #: A power of two that divides the group's first lane.
    multiple: int

    def stays_within(self, width: int) -> bool:
        """Whether the lanes count up by one between two multiples of `width`."""
        return self.step == 1 and self.multiple >= width


class AlignmentAnalysis:
    def __init__(self, facts: RangeAnalysis) -> None:
        self._facts = facts
        self._known: dict[tuple[Value, int, int], Group | None] = {}
        self._parts: dict[tuple[Value, int, int], Group | None] = {}
        self._linear, self._depth = LinearAnalysis(facts), 0

    def width(self, pointers: Value, mask: Value, axis: int, most_bytes: int) -> int:
        """The most lanes that are side by side in memory, aligned as a whole and masked alike."""
        size = pointers.pointee.size
        width = math.gcd(most_bytes // size, pointers.shape[axis])
        while width > 1:
            group, on = self.group(pointers, axis, width), self.group(mask, axis, width)
            is_aligned = group and group.step == size and group.multiple >= width * size
            if is_aligned and on and not on.step:
                break
            width //= 2
        return width

    def group(self, value: Value, axis: int | None, width: int) -> Group | None:
        """`width` is a power of two that divides the axis. Along no axis, nothing changes."""
        if axis is None or value.shape[axis] == 1:
            return self._uniform(value)
        key = (value, axis, width)
        if key not in self._known:
            self._known[key] = self._of_sum(self._linear(value), axis, width)
        return self._known[key]

    def _of_sum(self, form: Linear, axis: int, width: int) -> Group | None:
        for narrow in form.conditions:
            group = self.group(narrow.value, narrow.along(axis), width)
            room = min(group.multiple, 2 ** (narrow.value.dtype.bits - 1)) if group else 0
            if not (group and 0 <= group.step * (width - 1) < room):
                return None
        step, multiple = 0, _twos(form.constant)
        for term, number in form.terms.items():
            first, *scalars = (self._of_factor(factor, axis, width) for factor in term)
            if first is None or (first.step and scalars):
                return None
            twos = math.prod(each.multiple for each in (first, *scalars) if each) * _twos(number)
            step, multiple = step + number * first.step, min(multiple, twos)
        return Group(step, multiple)

    def _of_factor(self, factor: Factor, axis: int, width: int) -> Group | None:
        if isinstance(factor, Index):
            return Group(1, width) if factor.name == axis else Group(0, 1)
        value, own = factor.value, factor.along(axis)
        if own is None:
            return self._uniform(value)
        key = (factor.value, own, width)
        if key not in self._parts and value.op is not None and self._depth < DEPTH:
            self._depth += 1
            self._parts[key] = self._derive(value.op, value, own, width)
            self._depth -= 1
        return self._parts.get(key)

    def _uniform(self, value: Value) -> Group:
        if value.element.kind == "float":
            return Group(0, 1)
        natural = value.pointee.size if isinstance(value.element, Pointer) else 1
        return Group(0, max(natural, _twos(self._facts(value).multiple)))

    def _derive(self, op: Operation, value: Value, axis: int, width: int) -> Group | None:
        """Of a tile that is not linear."""
        if op.kind is ops.RESHAPE:
            (source,), step = op.args, math.prod(value.shape[axis + 1 :])
            for origin, size in enumerate(source.shape):
                if math.prod(source.shape[origin + 1 :]) == step and size % width == 0:
                    return self.group(source, origin, width)
        if not op.kind.elementwise and op.kind is not ops.LOAD:
            return None
        groups = [group for arg in op.args if (group := self.group(arg, axis, width))]
        if len(groups) < len(op.args) or op.attrs.get("volatile"):
            return None
        if not any(group.step for group in groups):
            return self._uniform(value)
        if op.kind in (ops.LT, ops.LE, ops.QUOT, ops.REM, ops.SHR, ops.AND):
            return self._cut(op, groups, width)
        if op.kind is ops.SELECT and not groups[0].step and groups[1].step == groups[2].step:
            return Group(groups[1].step, min(groups[1].multiple, groups[2].multiple))
        return None

    def _cut(self, op: Operation, groups: list[Group], width: int) -> Group | None:
        """Ops whose result jumps only where the counting operand reaches a multiple of `width`."""
        x, y = groups[::-1] if op.kind is ops.LE else groups
        if not x.stays_within(width) or y.step:
            return None
        number = constant(op.args[1])
        if op.kind is ops.SHR:
            is_uniform = number is not None and number >= width.bit_length() - 1
        else:
            is_uniform = y.multiple >= width
        if op.kind is ops.AND and number is not None and (int(number) + 1) % width == 0:
            return x
        # Division rounds toward zero, so below zero it jumps one lane later.
        if not is_uniform or (op.kind in (ops.QUOT, ops.REM) and not self._is_count(op)):
            return None
        if op.kind is ops.REM:
            return Group(1, min(x.multiple, y.multiple))
        return self._uniform(op.result)

    def _is_count(self, division: Operation) -> bool:
        """Whether the dividend is not negative.

        For a `trusted` op it is enough that `+`, `*`, `//` and `%` make it from such numbers. Under
        Triton's 32-bit program ids, `(block * BLOCK + iota) % n` could otherwise never be a vector.
        """
        kinds = _KEEPING_COUNTS if division.attrs.get("trusted") else ()
        seen, work = {division["x"]}, [division["x"]]
        while work:
            if self._facts(value := work.pop()).low >= 0:
                continue
            if (op := value.op) is None or op.kind not in kinds:
                return False
            terms = set(op.args[:1] if op.kind in (ops.QUOT, ops.REM) else op.args) - seen
            seen |= terms
            work += terms
        return True


_KEEPING_COUNTS = (ops.ADD, ops.MUL, ops.QUOT, ops.REM, ops.BROADCAST, ops.RESHAPE)


def _twos(multiple: int) -> int:
    return multiple & -multiple or _MOST
