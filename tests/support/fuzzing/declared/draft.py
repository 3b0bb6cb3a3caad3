"""A kernel while it is being written."""

import math
import random
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

from support.fuzzing.declared.case import LAYOUTS, Array
from support.fuzzing.declared.values import PRODUCT

#: The names whose meaning a later statement or trip may change.
_CHANGING = re.compile(r"\b[vrht]\d+\b")


class Draft:
    def __init__(self, seed, most_work):
        self.rng = rng = random.Random(seed)
        #: About the most tuples that the axes have together.
        self.work = min(
            most_work, rng.choice([30, 300, 300, 2000, 2000, 30_000, 300_000, 3_000_000])
        )
        self.float = "f64" if self.chance(0.15) else "f32"
        self.epsilon = 2.0**-52 if self.float == "f64" else 2.0**-23
        #: The type of most float arrays, which the kernel calls `T`.
        self.usual = self.float if self.float == "f64" else self.pick("f32", "f32", "f16", "bf16")
        self.is_exact = self.chance(0.45)
        self.axes, self.sizes, self.arrays, self.helpers = {}, {}, {}, {}
        self.const_sizes, self.optional = set(), set()
        self.scalars = {"alpha": self.pick(-1.5, 0.5, 2.0), "shift": rng.randint(0, 3)}
        #: What an expression may use: variables, arrays with a value like their elements, local
        #: arrays with their ranks and whether they have plain edges, and the indices of loops.
        self.named, self.readable, self.locals, self.counters = [], {}, {}, []
        #: The conditions of the `if`s and `while`s around the present statement.
        self.conditions = []
        #: How often the present statement may run.
        self.trips = 1
        #: For each output, a value with the bounds of what it holds.
        self.stored = {}
        self.text, self.python = [], []
        self._counts, self._depth, self._python_depth = Counter(), 1, 0

    def chance(self, share):
        return self.rng.random() < share

    def pick(self, *choices):
        return self.rng.choice(choices)

    def weighted(self, weights):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def some(self, items, least=0, most=5):
        """In any order."""
        items = sorted(items)
        count = max(self.rng.randint(least, most), self.rng.randint(least, most))
        return self.rng.sample(items, min(count, len(items)))

    def fresh(self, prefix):
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix]}"

    def size(self, value):
        self.sizes[name := self.fresh("N")] = value
        return name

    def measure(self, formula):
        return eval(formula, {}, self.sizes)

    def array(self, prefix, dtype, shape, **details):
        layouts = LAYOUTS if details.keys() <= {"contents"} and prefix == "x" else LAYOUTS[:-1]
        layout = self.pick(*layouts) if self.chance(0.3) else "plain"
        self.arrays[name := self.fresh(prefix)] = Array(
            dtype, tuple(shape), layout=layout, **details
        )
        return name

    def change(self, name, **details):
        self.arrays[name] = replace(self.arrays[name], **details)

    def note_sum(self, terms):
        """What lies outside a ragged sum of products may leak into it, so that stays finite."""
        if PRODUCT in terms.traits:
            for name in terms.traits & self.arrays.keys():
                self.change(name, poison=())

    def with_parents(self, axes):
        return frozenset(axes) | {self.axes[x].parent for x in axes if self.axes[x].parent}

    def count(self, axes):
        """At least the number of their tuples."""
        return math.prod(max(1, self.axes[axis].count) for axis in axes)

    def fits(self, axes):
        """Whether an array over these axes is small enough."""
        lengths = (max(1, self.measure(self.axes[axis].length)) for axis in axes)
        return len(axes) < 2 or math.prod(lengths) <= min(max(self.work, 3000), 1_200_000)

    @property
    def masked_axes(self):
        """Those that the conditions vary along."""
        return frozenset().union(*(each.axes for each in self.conditions))

    def loops_over(self, axes):
        """As the clauses of a comprehension, parents first."""
        return "".join(f" for {x.name} in {x.range}" for x in self.axes.values() if x.name in axes)

    def say(self, text=None, python=None):
        if text:
            self.text.append("    " * self._depth + text)
        if python:
            self.python.append("    " * self._python_depth + python)

    def define(self, name, value):
        """In Python only: a function of its axes, which holds on to today's variables."""
        held = (f"{each}={each}" for each in sorted(set(_CHANGING.findall(value.python))))
        parameters = ", ".join([*sorted(value.axes), *held])
        self.say(python=f"{name} = cache(lambda {parameters}: {value.python})")
        return value.called(name)

    def assign(self, name, value):
        self.say(f"{name} = {value.text}")
        return self.define(name, value)

    @contextmanager
    def block(self, text, python=None, *, condition=None, trips=1):
        """Python runs both branches of an `if`, with its condition on each store and update."""
        self.say(f"{text} {{", python)
        outside = [*self.named], {**self.locals}, [*self.counters], self.conditions, self.trips
        self.conditions = [*self.conditions, *[condition] * bool(condition)]
        self.trips *= max(trips, 1)
        self._depth += 1
        self._python_depth += bool(python)
        yield
        self._depth -= 1
        self._python_depth -= bool(python)
        self.named, self.locals, self.counters, self.conditions, self.trips = outside
        self.say("}")
