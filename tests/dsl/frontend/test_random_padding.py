"""Random nests of tiled loops give the same with blocks that overshoot as with ones that fit."""

import itertools
import random

import numpy as np
import pytest

from support.tile_kernels import run

SIZES = {"r": 3, "c": 5, "k": 5}
UPDATES = {
    "max": ("-inf", "maximum({}, {})"),
    "min": ("inf", "minimum({}, {})"),
    "sum": ("0.0", "{} + {}"),
}
FORMS = (
    *("exp(-abs({}) / 8)", "({} + 1)", "(-{})", "abs({})", "({} ** 2)", "(1 / ({} + 0.37))"),
    *("({} + {})", "({} - {})", "({} * {})", "maximum({}, {})", "where({} > 0.3, {}, 2.0)"),
)


class Nest:
    """An axis is a letter: `r` is a block of its indices, and `R` that block's size."""

    def __init__(self, seed):
        self.random, self.numbers, self.lines = random.Random(seed), itertools.count(), []
        self.lines.append(f"y[] = {self.value('', 'rck', 3)}")

    def value(self, axes, unbound, depth):
        if axes and depth <= 0:
            return f"{'v' if len(axes) == 1 else 'm'}_{axes}[{', '.join(axes)}]"
        if unbound and (not axes or self.random.random() < 0.5):
            name, make = f"t{next(self.numbers)}", self.product if axes[1:] else self.reduction
            return make(name, axes, self.random.choice(unbound), unbound, depth - 1)
        if axes[1:] and self.random.random() < 0.3:
            rows, columns = (self.value(axis, unbound, depth - 1) for axis in axes)
            return f"({rows}[:, None] - {columns}[None, :])"
        form = self.random.choice(FORMS)
        return form.format(*(self.value(axes, unbound, depth - 1) for _ in range(form.count("{"))))

    def loop(self, name, axes, first, axis):
        block, over = axis.upper(), self.random.choice(["range", "static_range"])
        self.lines += [
            f"{name} = full([{', '.join(axes.upper())}], {first}, f32)",
            f"for s{axis} in {over}(0, {SIZES[axis]}, {block}) {{",
            f"{axis} = s{axis} + arange({block})",
        ]

    def reduction(self, name, axes, axis, unbound, depth):
        kind, keeps_lanes = self.random.choice([*UPDATES]), self.random.random() < 0.5
        (first, update), reduced = UPDATES[kind], f"{kind}({{}}, {len(axes)})"
        self.loop(name, axes + axis * keeps_lanes, first, axis)
        term = self.value(axes + axis, unbound.replace(axis, ""), depth)
        term = term if keeps_lanes else reduced.format(term)
        self.lines += [f"{name} = {update.format(name, term)}", "}"]
        return reduced.format(name) if keeps_lanes else name

    def product(self, name, axes, axis, _, depth):
        self.loop(name, axes, "0.0", axis)
        a, b = self.value(axes[0] + axis, "", depth), self.value(axis + axes[1], "", depth)
        self.lines += [f"{name} += dot({a}, {b})", "}"]
        return name


@pytest.mark.parametrize("seed", range(30))
def test_results_do_not_depend_on_the_blocks(seed):
    rng, arrays, parameters = np.random.default_rng(seed), {}, []
    for axes in (*SIZES, *map("".join, itertools.permutations(SIZES, 2))):
        name, shape = f"{'v' if len(axes) == 1 else 'm'}_{axes}", [SIZES[axis] for axis in axes]
        arrays[name] = rng.choice(np.float32([-4, -2, -1, 1, 3]), shape)
        parameters.append(f"{name}: f32[{', '.join(f'N{axis}' for axis in axes)}]")
    header = f"kernel k({', '.join(parameters)}, out y: f32[], const R, const C, const K) {{"
    source, results = "\n".join([header, *Nest(seed).lines, "}"]), []
    sizes = {f"N{axis}": np.int64(size) for axis, size in SIZES.items()}
    for r, c, k in (SIZES.values(), (2, 4, 3), (1, 2, 1)):
        results.append(y := np.zeros((), np.float32))
        run(source, **arrays, **sizes, y=y, R=r, C=c, K=k)
    np.testing.assert_allclose(results[1:], results[0], rtol=1e-5, atol=1e-5, err_msg=source)
