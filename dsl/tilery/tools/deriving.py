"""The files of `tilery derive`: a declared op's gradient as kernels, and their spec.

A derivative holds for one set of types, constants and absent arrays. The kernel chooses among them
with `if`, and the spec requires what it does not cover.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import yaml

from tilery.declared.derivative.kernels import Derived, formatted, kernel_text
from tilery.frontend.expressions import literal
from tilery.frontend.tile_file import load_tile_text
from tilery.plan.derivatives import derived_for, facts_of
from tilery.plan.samples import Sample
from tilery.specfile.model import Spec
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.ir.types import BF16, F16, F32, F64, DType

MARK = "# Written by `tilery derive`"
_USUAL_TYPES = (F32, F64, F16, BF16)
#: With more cases than this, only the given one is written.
_MOST_CASES = 32


class DerivedFiles:
    """For calls like `sample`. The names in `fixed` keep their values there."""

    def __init__(
        self, spec: Spec, sample: Sample, fixed: Sequence[str], wrt: Sequence[str]
    ) -> None:
        self._spec, self._wrt, self.name = spec, wrt, f"{spec.name}_backward"
        self._facts = facts_of(spec, sample.scope)
        try:
            # A size that is known while compiling need not be known while deriving.
            general = {n: x for n, x in self._facts.items() if n not in spec.signature.const_sizes}
            self._first, self._facts = self._derived(general), general
        except CompileError:
            self._first = self._derived(self._facts)
        self._choices = {
            n: [x] if n in fixed else self._others(n, x) for n, x in self._facts.items()
        }
        is_many = math.prod(map(len, self._choices.values())) > _MOST_CASES
        chosen = () if is_many else product(*self._choices.values())
        cases = {x: self._derived(dict(zip(self._facts, x, strict=True))) for x in chosen}
        if not cases or any(x.bodies[1:] or x.bodies[0].helpers for x in cases.values()):
            self._choices = {name: [value] for name, value in self._facts.items()}
            cases = {(*self._facts.values(),): self._first}
        self._cases = cases

    def _others(self, name: str, value: Any) -> list[Any]:
        if isinstance(value, DType) and name in self._spec.signature.type_variables:
            allowed = self._spec.types.get(name, (value, *_USUAL_TYPES))
            return [
                x for x in dict.fromkeys(allowed) if x is value or (x.is_float and value.is_float)
            ]
        is_output = name in self._spec.signature.outputs
        return [True, False] if isinstance(value, bool) and not is_output else [value]

    def _derived(self, facts: Mapping[str, Any]) -> Derived:
        inputs = [
            p for p in self._spec.signature.parameters if p.kind == "array" and p.access == "in"
        ]
        floats = [p.name for p in inputs if facts.get(str(p.element), p.element).is_float]
        if not (wanted := [name for name in floats if name in (self._wrt or floats)]):
            raise CallError(
                "no-gradient", f"`{self._spec.name}` reads no such array of floats", self._spec.span
            )
        if reason := self._spec.why_no_gradient(wanted[0]):
            raise CallError("no-gradient", f"no gradient can be derived: {reason}", self._spec.span)
        return derived_for(self._spec, facts, wanted)

    def _condition(self, name: str, value: Any) -> str:
        parameter = self._spec.signature.by_name.get(name)
        if parameter and parameter.optional:
            return f"{name} is {'not ' * value}none"
        if isinstance(value, bool):
            return f"{'not ' * (not value)}{name}"
        return f"{name} {'is' if value is None else '=='} {literal(value)}"

    def _lines(self, chosen: tuple[Any, ...] = ()) -> list[str]:
        """Of the last kernel, for the cases that start so. It branches only where they differ."""
        if len(chosen) == len(self._choices):
            return self._cases[chosen].bodies[-1].lines
        name, branches = [*self._choices][len(chosen)], dict[tuple[str, ...], list[str]]()
        for value in self._choices[name]:
            body = tuple(self._lines((*chosen, value)))
            branches.setdefault(body, []).append(self._condition(name, value))
        *guarded, (last, _) = branches.items()
        lines: list[str] = []
        for own, conditions in guarded:
            lines += [f"{'} else ' * bool(lines)}if {' or '.join(conditions)} {{", *own]
        return [*lines, "} else {", *last, "}"] if guarded else [*last]

    def _parameters(self) -> list[str]:
        """With all that chooses a case, so that a call can be checked against it."""
        reads = [name for each in self._cases.values() for name in each.reads]
        reads += (name for name in self._facts if name not in self._spec.signature.outputs)
        return self._first.parameters(reads, keeps_optional=True)

    def source(self) -> str:
        first = self._first
        if len(first.bodies) > 1:
            return f"{MARK}.\n\n{first.text(self.name)}"
        kernel = kernel_text(self.name, self._parameters(), self._lines())
        return formatted("\n\n".join([f"{MARK}.", *first.bodies[0].helpers, kernel]))

    def spec(self) -> str:
        head = kernel_text(self.name, self._parameters(), [])
        signature = load_tile_text(head).kernels[self.name].signature
        known = {*signature.by_name, *signature.sizes}
        pinned = [(name, x[0]) for name, x in self._choices.items() if name in known and not x[1:]]
        document: dict[str, Any] = {
            "version": 1,
            "name": self.name,
            "doc": f"The gradient of `{self._spec.name}`.",
            "source": f"{self.name}.tile",
            "types": {name: [*map(str, self._choices[name])] for name in signature.type_variables},
            "require": [self._condition(name, value) for name, value in pinned],
        }
        if len(self._first.bodies) > 1:
            document["params"] = {
                p.name: str(p).replace(f"{p.name}: ", "", 1) if p.element else "const"
                for p in signature.parameters
            }
            document["steps"] = [{"kernel": name} for name in self._first.names(self.name)]
        if constants := [p.name for p in signature.parameters if p.kind == "const"]:
            facts = {name: self._facts[name] for name in constants}
            case = {n: x if isinstance(x, int | float) else literal(x) for n, x in facts.items()}
            document["test"] = {"cases": [case]}
        kept = {key: value for key, value in document.items() if value}
        return f"{MARK}.\n{yaml.safe_dump(kept, sort_keys=False, default_flow_style=False)}"
