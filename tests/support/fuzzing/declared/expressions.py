"""Random expressions over some `allowed` axes. Those that must be `exact` involve no rounding."""

import math
from dataclasses import replace

from support.fuzzing.declared.axes import value_of
from support.fuzzing.declared.reads import read
from support.fuzzing.declared.values import Value, added, formed, multiplied, number, rounded, tamed

#: None of these is steeper than 1.
_BOUNDED = ("tanh({})", "sin({})", "cos({})", "sigmoid({})", "erf({} / 2)")
_BOUNDED += ("rsqrt({0} * {0} + 1)", "(1 / (abs({}) + 1))")
_GROWING = ("sqrt(abs({}) + 1)", "log(abs({}) + 1)", "({} / 3)")


class Expressions:
    """`reduction` makes what binds an axis, with this as its first argument."""

    def __init__(self, k, reduction):
        self.k, self._reduction = k, reduction

    def any(self, allowed, depth, exact=False):
        """Of a size that products and sums can take."""
        k, exact = self.k, exact or self.k.is_exact
        if depth <= 0:
            return tamed(self._leaf(allowed, exact))
        forms = {self._leaf: 2, self._arithmetic: 6, self._choice: 2, self._stepped: 2, None: 5}
        form = k.weighted({**forms, self._smooth: 0 if exact else 3})
        if form is None:
            return tamed(
                self._reduction(self, allowed, depth - 1, exact) or self._leaf(allowed, exact)
            )
        return tamed(form(allowed, exact, depth - 1))

    def covering(self, value, axes):
        """With all of `axes` in it, and the parents of those that have outlived theirs in it.

        Without its parent, such a child would run over its ranges for all indices of the parent.
        """
        k = self.k
        axes = frozenset(axes) | k.with_parents(value.traits.intersection(axes))
        while missing := axes - value.axes:
            more = tamed(read(k, missing, missing))
            value = tamed(k.pick(added, added, multiplied)(value, more, k.epsilon))
        return value

    def condition(self, allowed, depth=0):
        k = self.k
        if k.chance(0.15):
            form = k.pick("({} and {})", "({} or {})", "({} & (not {}))", "({} != {})")
            sides = self.condition(allowed, depth - 1), self.condition(allowed, depth - 1)
            return formed(form, *sides, kind="bool")
        if allowed and k.chance(0.35):
            x = value_of(k, k.pick(*sorted(allowed)))
            y = k.pick(
                number(1), number(4), *(value_of(k, axis) for axis in sorted(allowed - x.axes))
            )
        else:
            x, y = self.any(allowed, depth, exact=True), number(k.pick(0, 1, -1))
        form = f"({{}} {k.pick('<', '<=', '>', '>=', '!=', '!=', '==')} {{}})"
        return formed(form, as_number(x), y, kind="bool", size=1, grain=1)

    def _leaf(self, allowed, exact, depth=0):
        k = self.k
        named = [x for x in k.named if x.axes <= allowed and not (exact and x.error)]
        match k.weighted(
            {"read": 12, "named": 12 * bool(named), "axis": bool(allowed), "scalar": 1}
        ):
            case "named":
                return k.pick(*named, named[-1])
            case "axis":
                return value_of(k, k.pick(*sorted(allowed)))
            case "scalar":
                sizes = [Value(name, name, "int", n + 1) for name, n in k.sizes.items()]
                scalars = [
                    Value("alpha", "alpha", "float", 2, 2),
                    Value("shift", "shift", "int", 3),
                ]
                return k.pick(*scalars, *sizes[:2], *k.counters)
        mask = self.condition(allowed) if k.chance(0.05) else None
        axes = k.some(allowed, 0 if k.chance(0.1) else 1, 3)
        found = read(k, axes, allowed, mask=mask if axes else None)
        return self._leaf(allowed, exact) if exact and found.error else found

    def _arithmetic(self, allowed, exact, depth):
        k, x = self.k, self.any(allowed, depth, exact)
        y = (
            number(k.pick(2, -3, 1, 0.5, -1.25))
            if k.chance(0.2)
            else self.any(allowed, depth, exact)
        )
        match k.weighted(
            {"+": 4, "-": 2, "*": 4, "neg": 0.5, "square": 0.7, "half": 0.5, "fn": 0.7}
        ):
            case "*":
                return multiplied(x, y, k.epsilon)
            case "neg":
                return formed("(-{})", as_number(x))
            case "square":
                return replace(multiplied(x, x, k.epsilon), text=f"({as_number(x).text} ** 2)")
            case "half":
                return formed("({} / 4)", x, kind="float", grain=4 * x.grain)
            case "fn":
                k.helpers["blend"] = "fn blend(a, b) {\n    return a - b * 2\n}"
                value = added(x, multiplied(y, number(2), k.epsilon), k.epsilon, "-")
                return replace(value, text=f"blend({x.text}, {y.text})")
            case sign:
                return added(x, y, k.epsilon, sign)

    def _choice(self, allowed, exact, depth):
        k, x = self.k, as_number(self.any(allowed, depth, exact))
        if k.chance(0.25):
            return formed(
                k.pick("abs({})", "clamp({}, -1, 2)", "maximum({}, 0)"), x, size=max(x.size, 2)
            )
        y = as_number(self.any(allowed, depth - 1, exact))
        if k.chance(0.4):
            return formed(k.pick("maximum({}, {})", "minimum({}, {})"), x, y)
        return formed("where({}, {}, {})", self.condition(allowed, depth - 1), x, y)

    def _stepped(self, allowed, exact, depth):
        """Functions that jump, and so need an exact operand."""
        k, x = self.k, as_number(self.any(allowed, depth, exact=True))
        match k.pick("compare", "divide", "cast", "bits" if x.kind == "int" else "floor"):
            case "compare":
                return self.condition(allowed, depth)
            case "divide" if x.kind == "int" and k.chance(0.4):
                y = converted(k, self.any(allowed, 0, exact=True), "i32")
                sign, function = k.pick(("//", "quotient"), ("%", "modulo"))
                return formed(f"({{}} {sign} {{}})", x, y, python=function + "({}, {})")
            case "divide":
                form = k.pick("({} // 2)", "({} // -3)", "({} % 5)", "({} % -4)")
                return formed(form, x, size=max(x.size + 1, 5))
            case "floor":
                return formed("floor({})", x, size=x.size + 1, grain=1)
            case "bits" if k.chance(0.2):
                python = "({} * 2654435761 % 2**32 >> 29)"
                return formed("i32(u32({}) * 2654435761 >> 29)", x, python=python, size=7)
            case "bits":
                form = k.pick("({} & 6)", "({} | 1)", "({} ^ 5)", "({} << 2)", "({} >> 1)", "(~{})")
                return formed(form, x, size=4 * x.size + 8)
        floats = [k.float] + ["f16", "bf16"] * (k.float == "f32")
        return converted(k, x, k.pick("i32", "i64", "u8", "i8", *floats))

    def _smooth(self, allowed, exact, depth):
        k, x = self.k, as_number(self.any(allowed, depth))
        x = x if x.kind == "float" or k.chance(0.5) else converted(k, x, k.float)
        if k.chance(0.25):
            x = tamed(x, 3)
            size = math.exp(x.size)
            value = formed("exp({})", x, kind="float", size=size, error=x.error * size * 2)
        elif k.chance(0.7):
            error = x.error * 2 + k.epsilon * x.size
            value = formed(k.pick(*_BOUNDED), x, kind="float", size=1, error=error)
        else:
            value = formed(k.pick(*_GROWING), x, kind="float", size=x.size + 1)
        return rounded(replace(value, error=value.error + k.epsilon), k.epsilon, 16)


def as_number(x):
    return formed("i32({})", x, python="int({})") if x.kind == "bool" else x


def converted(k, x, dtype):
    """An operand that is not exact goes only to the kernel's own float type."""
    kind = "float" if "f" in dtype else "int"
    size = 255 if dtype in ("u8", "i8") else x.size * (1 + 2**-7 * (dtype == "bf16"))
    python = f"cast({{}}, '{dtype}')" if not x.error else "{}"
    grain = x.grain if kind == "float" else 1
    x = replace(x, python=x.typed)
    return formed(dtype + "({})", x, python=python, kind=kind, size=size, grain=grain)
