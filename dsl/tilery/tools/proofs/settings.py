"""What a call fixes when it compiles, and so is tried value by value: types, flags and absence."""

from __future__ import annotations

from typing import Any

from tilery.plan.scope import Scope
from tilery.specfile.model import Formulas, Spec


def settings_of(spec: Spec) -> list[dict[str, Any]]:
    """Those of each test case; and those of the first, with one thing changed at a time."""
    signature = spec.signature
    optional = [p.name for p in signature.parameters if p.optional]
    found = [_stated(spec, case, optional) for case in spec.test.cases or ({},)]
    first = {name: value for name, value in found[0].items() if name not in optional}
    found += first, first | dict.fromkeys(optional)
    found += (first | {name: dtype} for name, allowed in spec.types.items() for dtype in allowed)
    for flag in (p for p in signature.parameters if p.kind == "const" and p.default):
        if flag.default and isinstance(usual := flag.default.term, bool):
            found.append(first | {flag.name: not first.get(flag.name, usual)})
    return [each for place, each in enumerate(found) if each not in found[:place]]


def _stated(spec: Spec, case: Formulas, optional: list[str]) -> dict[str, Any]:
    signature, values = spec.signature, Scope.of(case)
    varying = {*signature.sizes, *(p.name for p in signature.parameters if p.kind == "scalar")}
    types = {name: spec.types_of(name)[0] for name in signature.type_variables}
    absent = {name: None for name in optional if name in case and not values[name]}
    return types | {n: values[n] for n in case if n not in varying and n not in optional} | absent
