"""Random reductions, products, softmaxes and scans."""

import math
from dataclasses import replace

from support.fuzzing.declared.axes import value_of
from support.fuzzing.declared.expressions import as_number, converted
from support.fuzzing.declared.reads import element, read
from support.fuzzing.declared.values import (
    EXACT,
    PRODUCT,
    Value,
    formed,
    multiplied,
    rounded,
    steps_of_sum,
    tamed,
)

#: The parameters of each, and its results in the kernel and in Python.
_COMBINERS = {
    "plus": ("a, b", "a + b"),
    "widest": ("a, b", "where(abs(a) > abs(b), a, where(abs(a) < abs(b), b, maximum(a, b)))"),
    "best": ("a, p, b, q", "maximum(a, b), where(a > b, p, where(b > a, q, minimum(p, q)))"),
    "latest": ("a, b", "where(b != 0, b, a)"),
    "recurrence": ("a, p, b, q", "a * b, p * b + q"),
}


def reduction(e, allowed, depth, exact, is_stored=False):
    """None if no axis can be bound here. Only one that `is_stored` may give an infinity or NaN."""
    k = e.k
    forms = {"sum": 5, "product": 6, "extreme": 3, "place": 1.5, "logic": 1, "prod": 0.7}
    forms |= {"combine": 1, "scan": 2.5}
    if not exact:
        forms |= {"mean": 3, "logsumexp": 2, "softmax": 3, "attention": 6}
    form = k.weighted(forms)
    usable = k.axes.keys() - k.masked_axes
    keeps = form in ("scan", "softmax")
    unbound = usable - allowed
    choices = usable & allowed if keeps else unbound if unbound and k.chance(0.85) else usable
    is_single = keeps or form in ("place", "attention") or k.chance(0.7)
    axes = frozenset(k.some(choices, 1, 1 if is_single else 3))
    # An axis brings its parent, which must be bound here or outside.
    if lacking := k.with_parents(axes) - axes - allowed:
        if keeps or form in ("place", "attention") or not lacking <= usable:
            return None
        axes |= lacking
    if not axes:
        return None
    # Going along a parent for one index of its child means looking at every parent.
    costly = {x for x in allowed - axes if k.axes[x].parent in axes and not k.fits(allowed | axes)}
    binding = _Binding(e, axes, (allowed | axes) - costly, depth, exact, is_stored)
    return getattr(binding, form)()


class _Binding:
    def __init__(self, e, axes, allowed, depth, exact, is_stored):
        self.e, self.k, self.axes, self.allowed = e, e.k, axes, allowed
        self.depth, self.exact, self.is_stored = depth, exact, is_stored
        self.count, self.axis = e.k.count(axes), min(axes)
        names = e.k.some(axes, 5, 5)
        self.listed = names[0] if len(names) == 1 else f"[{', '.join(names)}]"

    def operand(self, exact=False):
        value = self.e.any(self.allowed, self.depth, exact or self.exact)
        return self.e.covering(value, self.axes)

    def terms(self, x, *conditions):
        """The clauses of a comprehension. A child that stays free limits its parent's indices."""
        k = self.k
        children = [k.axes[a] for a in sorted(x.axes - self.axes) if k.axes[a].parent in self.axes]
        tests = [*(f"{child.name} in {child.range}" for child in children), *conditions]
        return k.loops_over(self.axes) + "".join(f" if {test}" for test in tests)

    def bound(self, text, python, x, **changes):
        """In both forms, `{}` stands for `x`. In Python's, `...` stands for the loops."""
        axes = (x.axes | self.k.with_parents(self.axes)) - self.axes
        value = formed(text, x, python=python.replace("...", self.terms(x)), axes=axes)
        orphans = {axis for axis in axes if self.k.axes[axis].parent in self.axes}
        value = replace(value, traits=value.traits | orphans, **changes)
        return replace(self.k.define(self.k.fresh("r"), value), text=value.text)

    def finite(self, value, size=None):
        """Unless it is stored as it is, what no index gives is brought back into range."""
        if self.is_stored and value.kind == "float":
            return replace(value, traits=value.traits | {"unbounded"})
        size = math.ceil(size or value.size)
        return formed(f"minimum(maximum({{}}, -{size}), {size})", value, size=size)

    def surely_finite(self, value, x):
        axes = [self.k.axes[axis] for axis in self.axes]
        is_limited = any(self.k.axes[axis].parent in self.axes for axis in x.axes)
        has_terms = all(axis.is_whole and not axis.parent and axis.count for axis in axes)
        return value if has_terms and not is_limited else self.finite(value)

    def summed(self, x):
        k = self.k
        x = x if x.error else tamed(x, EXACT // 2 // self.count)
        k.note_sum(x)
        text, sizes = f"sum({{}}, {self.listed})", {"size": x.size * self.count}
        if len(self.axes) == 1 and k.chance(0.1):
            k.helpers["total"] = "fn total(terms, along) {\n    return sum(terms, along)\n}"
            text = text.replace("sum", "total")
        total = self.bound(text, "sum([{}...])", x, error=x.error * self.count, **sizes)
        return rounded(total, k.epsilon, steps_of_sum(self.count))

    def sum(self):
        return self.summed(self.operand())

    def product(self):
        """Two groups of factors that share the bound axes, and perhaps a batch."""
        k, sides = self.k, [set(self.axes), set(self.axes)]
        for place, axis in enumerate(k.some(self.allowed - self.axes, 5, 5)):
            for side in [sides[place]] if place < 2 else k.pick(sides, sides[:1], sides[1:]):
                side.add(axis)
        kind, factors = k.pick("float", "float", "float", "int"), []
        for side in map(frozenset, sides):
            x = read(k, side, side, kind)
            if k.chance(0.2) or (x.error and self.exact):
                x = self.e.any(side, self.depth, self.exact)
            factors.append(self.e.covering(tamed(x), self.axes))
        if k.chance(0.2):
            factors.append(tamed(self.e.any(self.allowed, 0, self.exact), 3))
        value, *others = factors
        for factor in others:
            value = multiplied(value, factor, k.epsilon)
        return self.summed(value)

    def mean(self):
        k, x = self.k, self.operand()
        k.note_sum(x)
        is_exact = not x.error and x.size * x.grain * self.count < EXACT
        error = x.error + k.epsilon * x.size * (4 if is_exact else steps_of_sum(self.count))
        mean = self.bound(
            f"mean({{}}, {self.listed})", "mean([{}...])", x, kind="float", error=error
        )
        return self.surely_finite(mean, x)

    def with_holes(self):
        """An operand for what skips NaN."""
        k, axes = self.k, sorted(self.axes | set(self.k.some(self.allowed, 0, 2)))
        if not k.fits(axes):
            return None
        name = k.array(
            "x", k.usual, [k.axes[x].length for x in axes], contents=("holes", "-9", "9")
        )
        return element(name, [value_of(k, axis) for axis in axes], Value("", "", "float", 9))

    def extreme(self):
        name, holes = self.k.pick("max", "min"), self.k.chance(0.15) and self.with_holes()
        x = holes or as_number(self.operand())
        value = self.bound(f"{name}({{}}, {self.listed})", f"{name}imum(*[{{}}...])", x)
        return self.finite(value) if holes else self.surely_finite(value, x)

    def place(self):
        k, name = self.k, self.k.pick("argmax", "argmin")
        x = (k.chance(0.2) and self.with_holes()) or as_number(self.operand(exact=True))
        python, size = f"{name}([({self.axis}, {{}})...])", value_of(k, self.axis).size
        return self.bound(f"{name}({{}}, {self.axis})", python, x, kind="int", size=size, grain=1)

    def logic(self):
        name, x = self.k.pick("any", "all"), as_number(self.operand(exact=True))
        x = formed("({} == 3)" if name == "any" else "({} != 3)", x, size=1, grain=1)
        return self.bound(f"{name}({{}}, {self.listed})", name + "([{}...])", x, kind="bool")

    def factor(self):
        """One whose products are exact, however many."""
        one, x = self.k.pick("1", "1.0"), as_number(self.operand(exact=True))
        kind = "float" if "." in one else "int"
        return formed(f"where({{}} > 0, -{one}, {one})", x, kind=kind, size=1, grain=1)

    def prod(self):
        x = tamed(as_number(self.operand(exact=True)), 3) if self.count < 9 else self.factor()
        sizes = {"size": x.size**self.count, "grain": x.grain**self.count}
        return self.bound(f"prod({{}}, {self.listed})", "prod([{}...])", x, **sizes)

    def combiner(self, name):
        """Its operands as one tuple, and what picks a result."""
        k, (parameters, results) = self.k, _COMBINERS[name]
        k.helpers[name] = f"fn {name}({parameters}) {{\n    return {results}\n}}"
        k.say(python=f"{name} = lambda {parameters}: ({results},)")
        x = tamed(as_number(self.operand(exact=True)), min(256, EXACT // 2 // self.count))
        x = converted(k, x, k.float if x.kind == "float" else "i32")
        size = x.size * (self.count if name in ("plus", "recurrence") else 1)
        k.note_sum(x)
        if "p" not in parameters:
            return formed("{}", x, python="({},)", size=size), ""
        first = self.factor() if name == "recurrence" else as_number(self.operand(exact=True))
        first = converted(k, first, k.float if x.kind == "float" else "i32")
        return formed("({}, {})", first, x, kind=x.kind, size=size), "[1]"

    def combine(self):
        name = self.k.pick("plus", "widest", "best")
        x, item = self.combiner(name)
        python = f"fold({name}, [{{}}...], 2){item or '[0]'}"
        return self.bound(f"reduce({{}}, {self.listed}, {name}){item}", python, x)

    def scan(self):
        k, axis, is_reversed = self.k, self.axis, self.k.chance(0.3)
        name = k.pick("cumsum", "cumsum", "cumsum", "cumprod", "plus", "latest", "recurrence")
        ending = ", reverse=true)" if is_reversed else ")"
        if name in _COMBINERS:
            x, item = self.combiner(name)
            text = f"associative_scan({{}}, {axis}, {name}{ending}{item}"
            python = f"fold({name}, ...){item or '[0]'}"
        else:
            x = self.factor() if name == "cumprod" else as_number(self.operand())
            if name == "cumsum":
                x = x if x.error else tamed(x, EXACT // 2 // self.count)
                x = replace(x, size=x.size * self.count, error=x.error * self.count)
            text, python = f"{name}({{}}, {axis}{ending}", f"{name[3:]}(...)"
        x = replace(k.define(k.fresh("r"), x), text=x.text)
        clauses = self.terms(x, f"{axis} {'>=' if is_reversed else '<='} here")
        terms = f"[{{}}{clauses}]" + "[::-1]" * is_reversed
        python = f"(lambda here: {python.replace('...', terms)})({axis})"
        value = formed(text, x, python=python, axes=x.axes | k.with_parents(self.axes))
        value = replace(k.define(k.fresh("r"), value), text=value.text)
        return rounded(value, k.epsilon, steps_of_sum(self.count))

    def scores(self):
        """With how far their powers may be out, as a share. Some may be -inf."""
        k = self.k
        if k.chance(0.4) and (inner := k.axes.keys() - self.allowed - k.masked_axes):
            axis = frozenset([k.pick(*sorted(inner))])
            if k.with_parents(axis) <= self.allowed | axis:
                x = _Binding(self.e, axis, self.allowed | axis, 0, False, False).product()
                x = self.e.covering(tamed(x), self.axes)
                scale = 2 ** math.ceil(math.log2(max(1, x.size / 16)))
                x = formed(
                    f"({{}} / {scale})", x, kind="float", size=x.size / scale, grain=x.grain * scale
                )
                return x, self.share(x)
        x = tamed(as_number(self.operand()), 8)
        x = x if x.kind == "float" else converted(k, x, k.float)
        if k.chance(0.25):
            x = formed("where({}, {}, -inf)", self.e.condition(self.allowed), x)
            x = replace(x, traits=x.traits | {"masked"})
        return x, self.share(x)

    def share(self, x):
        return 4 * x.error + self.k.epsilon * (8 * x.size + 32 + steps_of_sum(self.count))

    def logsumexp(self):
        x, share = self.scores()
        sizes = {"size": x.size + math.log(self.count) + 1, "error": 2 * share}
        value = self.bound(f"logsumexp({{}}, {self.listed})", "logsumexp([{}...])", x, **sizes)
        return self.finite(value) if "masked" in x.traits else self.surely_finite(value, x)

    def softmax(self):
        x, share = self.scores()
        total = self.bound("{}", "sum([exp({})...])", x)
        text, python = f"softmax({{}}, {self.axis})", "(exp({}) / ({} or 1))"
        value = formed(text, x, total, python=python, size=1, error=share)
        return replace(value, traits=value.traits | {PRODUCT})

    def attention(self):
        """The weights add up to 1, which bounds the sum far better than its terms do."""
        k, allowed = self.k, self.allowed
        # An axis that only the values have.
        extra = k.some(allowed - k.with_parents(self.axes), 0, 1)
        self.allowed = allowed - set(extra)
        weights = self.softmax()
        self.allowed, share = allowed, weights.error
        if k.usual in ("f16", "bf16") and k.chance(0.5):
            weights = replace(weights, text=f"{k.usual}({weights.text})")
            share += 2**-7 if k.usual == "bf16" else 2**-10 + self.count * 2**-24
        axes = self.axes | {*extra, *k.some(allowed, 0, 1)}
        values = self.e.covering(tamed(read(k, axes, axes, "float")), self.axes)
        x = multiplied(weights, values, k.epsilon)
        k.note_sum(x)
        sizes = {"size": values.size, "error": 2 * share * values.size + values.error}
        return self.bound(f"sum({{}}, {self.axis})", "sum([{}...])", x, **sizes)
