"""Random kernels of smooth floats alone, whose local arrays and loops feed each other.

The general generator seldom makes such chains, and they are where adjoints go wrong.
"""

import random

from support.fuzzing.declared.case import Array, Case

_WINDOWS = ["< 3", "in range(-1, 2)", "< K", "< i + 1", "in range(i - 1, minimum(2 * i, N))"]
_ENDINGS = ["", "", "", ', border="clamp"', ', border="wrap"', ', border="mirror"', ", mask=i != 1"]


class _Writer:
    def __init__(self, seed):
        self.rng, self.arrays, self.values = random.Random(seed), ["x", "w"], []

    def index(self, own, axes):
        pick, shift = self.rng.choice, self.rng.randint(-2, 2)
        forms = [own] * 5 + [f"{own} + {shift}", f"2 * {own} + {shift}", f"N - {own}", "1"]
        forms += [f"{own} // 2", f"at[{own}]", pick(axes)]
        if "d" in axes:
            forms += [
                "d",
                f"{own} + d",
                f"{own} - d + {shift}",
                f"2 * {own} + d",
                f"3 * {own} - d",
            ] * 2
        return pick(forms)

    def read(self, axes):
        place = f"{self.index('i', axes)}, {self.index('j', axes)}"
        return f"{self.rng.choice(self.arrays)}[{place}{self.rng.choice(_ENDINGS)}]"

    def value(self, depth, axes=("i", "j")):
        pick = self.rng.choice
        if not depth:
            return pick(self.values) if self.values and pick((0, 1)) else self.read(axes)
        x, y = (self.value(depth - 1, axes) for _ in range(2))
        window = f"{self.value(depth - 1, (*axes, 'd'))} * x[d, j]"
        along = f"{x} * x[i, j]"
        return pick([
            f"sin({x})", f"({x} * {y})", f"({x} - {y})", f"where(i < j, {x}, {y})", x,
            f"sum({window}, d)", f"sum({window}, d)", f"sum(softmax({window}, d) * {y}, d)",
            f"sum({along}, {pick('ij')})", f"cumsum({along}, {pick('ij')})",
            f"softmax({along}, {pick('ij')})", f"logsumexp({along}, {pick('ij')})",
        ])  # fmt: skip

    def stores(self, name):
        yield f"{name}[i, j] = {self.value(2)}"
        if self.rng.random() < 0.4:
            place = self.rng.choice(["i + 1, j", "2 * i, j - 1", "j, i"])
            yield f"{name}[{place}] {self.rng.choice(['=', '+='])} {self.value(1)}"

    def lines(self):
        yield f"axis i < N, j < M, d {self.rng.choice(_WINDOWS)}"
        for name in ("a", "b")[: self.rng.randint(0, 2)]:
            if self.rng.random() < 0.75:
                yield from self.stores(name)
                self.arrays += [name] * 3
                yield f"{name}_read = {name}[i, j]"
            else:
                yield f"{name}[i, j] = {self.value(1)}"
                self.arrays += [name] * 3
                step = f"sin({self.read(('i', 'j'))} * {name}[i, j] + w[t, j])"
                yield f"for t in range(K) {{ {name}[i, j] = {step} }}"
        yield from self.stores("y")


def smooth_case(seed):
    writer = _Writer(seed)
    head = "x: f64[N, M], w: f64[K, M], at: i32[N], out y: f64[N, M]"
    source = "\n".join([f"kernel k({head}) {{", *(f"    {x}" for x in writer.lines()), "}\n"])
    arrays = {
        "x": Array("f64", ("N", "M"), contents=("whole", "-4", "4", 4)),
        "w": Array("f64", ("K", "M"), contents=("whole", "-4", "4", 4)),
        "at": Array("i32", ("N",), contents=("whole", "-1", "N", 1)),
        "y": Array("f64", ("N", "M"), "out"),
    }
    sizes = {name: writer.rng.choice([1, 2, 3, 4, 5, 6]) for name in "NMK"}
    return Case(source, sizes, arrays, {}, is_gradient=True)
