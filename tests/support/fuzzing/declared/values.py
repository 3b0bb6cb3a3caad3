"""An expression in both languages, with bounds that say how closely its results must agree."""

import math
from dataclasses import dataclass, replace

#: Below so many steps of its grain, a value is exact in f32.
EXACT = 2**23
#: Among `traits`: a product went into the value.
PRODUCT = "*"


@dataclass(frozen=True)
class Value:
    text: str
    python: str
    #: "bool", "int" or "float".
    kind: str
    #: No partial result is larger, in whatever order its sums are taken.
    size: float
    #: If it is exact, it is a whole number of 1 / grain.
    grain: int = 1
    #: How far rounding may move it. 0 means that all targets give just the same number.
    error: float = 0
    axes: frozenset = frozenset()
    #: The names of the arrays that went into it, and of the axes that outlived their parents.
    traits: frozenset = frozenset()

    @property
    def typed(self):
        """In Python, where a float may have become an int, and casts would treat it as one."""
        return f"float({self.python})" if self.kind == "float" else self.python

    def called(self, name):
        """As a variable, which in Python is a function of its axes."""
        return replace(self, text=name, python=f"{name}({', '.join(sorted(self.axes))})")


def number(x):
    kind, text = "float" if isinstance(x, float) else "int", f"({x})" if x < 0 else str(x)
    return Value(text, text, kind, max(abs(x), 1), x.as_integer_ratio()[1])


def formed(text, *operands, python=None, **changes):
    """Fills the operands into a form. By default it has the bounds of a choice among them."""
    value = Value(
        text.format(*(x.text for x in operands)),
        (python or text).format(*(x.python for x in operands)),
        "float" if any(x.kind == "float" for x in operands) else "int",
        max(x.size for x in operands),
        max(x.grain for x in operands),
        max(x.error for x in operands),
        frozenset().union(*(x.axes for x in operands)),
        frozenset().union(*(x.traits for x in operands)),
    )
    return replace(value, **changes)


def rounded(value, epsilon, steps=2):
    """After some steps of float arithmetic, which round unless it is exact and small."""
    if value.kind != "float" or (not value.error and value.size * value.grain < EXACT):
        return value
    return replace(value, error=value.error + steps * epsilon * value.size)


def steps_of_sum(count):
    """Roundings that add up, generously: equal terms all round the same way."""
    return 8 + min(count, 4 * math.sqrt(count) + count / 32)


def added(x, y, epsilon, sign="+"):
    total = formed(f"({{}} {sign} {{}})", x, y, size=x.size + y.size, error=x.error + y.error)
    return rounded(total, epsilon)


def multiplied(x, y, epsilon):
    error = x.error * y.size + y.error * x.size + x.error * y.error
    product = formed("({} * {})", x, y, size=x.size * y.size, grain=x.grain * y.grain, error=error)
    return rounded(replace(product, traits=product.traits | {PRODUCT}), epsilon)


def tamed(x, most=256):
    """At most `most` steps of its grain. A remainder keeps every change in `x` in sight."""
    if x.error:
        scale = 2.0 ** math.ceil(math.log2(max(1, x.size / most)))
        scaled = formed(f"({{}} / {scale})", x, size=x.size / scale, error=x.error / scale)
        return x if scale == 1 else scaled
    if x.size * x.grain <= most:
        return x
    whole = x if x.grain == 1 else formed(f"({{}} * {x.grain})", x, grain=1)
    half = 3 if most >= 3 else 1
    return formed(f"({{}} % {2 * half + 1} - {half})", whole, size=half)
