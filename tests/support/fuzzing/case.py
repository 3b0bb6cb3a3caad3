"""A kernel with all that is needed to run it again, whatever becomes of the generator."""

import json
import zlib
from dataclasses import dataclass, fields
from functools import cache

import numpy as np

from support.guarded import FILLER, guarded
from tilery_compiler.diagnostics import Source
from tilery_compiler.ir import numerics
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.ir.printer import print_function
from tilery_compiler.ir.types import F64, Pointer

#: The elements by which `y` starts after `x`, when they overlap.
SHIFT = 3


@dataclass(frozen=True)
class Case:
    function: Function
    grid: tuple
    #: By parameter, in their order: a scalar's value, or an array's length.
    numbers: dict
    overlap: bool
    #: Whether arrays start at a guard page. Otherwise they end at one.
    at_start: bool

    def arguments(self):
        """Fresh ones, the same each time."""
        made = {}
        for param in self.function.params:
            made[param.name] = number = self.numbers[param.name]
            if isinstance(param.element, Pointer):
                extra = SHIFT if self.overlap and param.name == "x" else 0
                data = np.resize(_contents(param.name, param.pointee), number + extra)
                made[param.name] = guarded(data, at_start=self.at_start)
        if self.overlap:
            # Arrays shorter than the shift leave a gap, which is outside both.
            made["x"][self.numbers["x"] : SHIFT].view(np.uint8)[...] = FILLER
            made["x"], made["y"] = made["x"][:-SHIFT], made["x"][SHIFT:]
        return made

    def text(self, target):
        """The IR, with the launch in a comment on its second line."""
        launch = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        version, rest = print_function(self.function, debug_info=False).split("\n", 1)
        return f"{version}\n# {json.dumps({'target': target, **launch})}\n{rest}"

    def __reduce__(self):
        """For a child that is not forked. The IR itself holds functions that do not pickle."""
        return _unpickled, (self.text(None),)


def _unpickled(text):
    return _parsed("case.ir", text)[0]


def read_case(path):
    """Gives the case and its target."""
    return _parsed(path.name, path.read_text())


def _parsed(file, text):
    launch = json.loads(text.splitlines()[1].removeprefix("#"))
    target, grid = launch.pop("target"), tuple(launch.pop("grid"))
    function = parse_function(Source(file, text))
    for param, name in zip(function.params, launch["numbers"], strict=True):
        param.name = name
    return Case(function, grid, **launch), target


@cache
def _contents(name, dtype):
    """`x` and `y` hold anything, and the others small whole numbers, whose sums are exact."""
    rng, count = np.random.RandomState(zlib.crc32(name.encode())), 4099
    if name not in ("x", "y"):
        return rng.randint(0 if dtype.kind == "unsigned" else -3, 4, count).astype(dtype.numpy)
    small, is_odd = rng.randint(-50, 50, count), rng.rand(count) < 0.1
    if dtype.is_float:
        odd = rng.choice([np.nan, np.inf, -np.inf, -0.0, 0.1, 1e-6, 3e9, -7e18, 1e30], count)
        with np.errstate(all="ignore"):
            return numerics.cast(np.where(is_odd, odd, small / 4), F64, dtype)
    if dtype.kind == "bool":
        return small > 0
    low, high = dtype.limits
    odd = rng.choice(np.array([low, low + 1, high, high - 1, high // 3], dtype.numpy), count)
    return np.where(is_odd, odd, small.astype(dtype.numpy))
