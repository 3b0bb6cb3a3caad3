"""Writes the spec that launches a schedule's kernels.

The op keeps the declared kernel's signature, so that its callers and its reference still fit. The
types, constants and absent arrays that the kernels were made for become conditions.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tilery.frontend.expressions import Expression, literal
from tilery.frontend.fragments import parse_expression
from tilery.frontend.signature import Dimension, Parameter
from tilery.frontend.tile_file import load_tile_text
from tilery.plan.plan import Scheduled
from tilery.plan.samples import Sample
from tilery.plan.scope import Scope
from tilery.specfile.model import Spec
from tilery.specfile.origins import beside
from tilery.tools.inputs import input_files
from tilery.tools.tiled import MARK
from tilery_compiler.diagnostics import CallError, Span


class TiledSpec:
    """For the call `sample` of `spec`, in which one step came to `scheduled`."""

    def __init__(self, spec: Spec, sample: Sample, scheduled: Scheduled) -> None:
        self._spec, self._sample = spec, sample
        step, self._entries, self._schedule = scheduled
        self._kernel, self._launch = step.kernel, step.launches[sample.device]
        self._signature = step.kernel.signature
        #: Otherwise the rest of the spec is about another signature, and is left out.
        self._is_whole_op = spec.signature is self._signature
        self.name = spec.name if self._is_whole_op else step.kernel.name

    def text(self, source: str, kernels: Sequence[str], folder: Path) -> str:
        """`source` has the `kernels`, and both files are to lie in `folder`."""
        spec, signature = self._spec, self._signature
        conditions = list(self._conditions())
        backward = self._is_whole_op and spec.backward and spec.backward.span
        document = {
            "version": 1,
            "name": self.name,
            "doc": self._is_whole_op and spec.doc,
            "source": f"{self.name}.tile",
            "types": _Line({n: [str(self._entries[n])] for n in signature.type_variables}),
            "params": {p.name: self._declaration(p) for p in signature.parameters},
            "require": [*conditions, *self._mentions(source, conditions)],
            "steps": list(self._steps(kernels)),
            "backward": backward and _relative(Path(backward.source.name), folder),
            "test": self._is_whole_op and _without_empty(self._test(conditions, folder)),
        }
        text = yaml.dump(_without_empty(document), Dumper=_Dumper, sort_keys=False, width=2**30)
        return f"{MARK}, for a {self._sample.device} device.\n{text}"

    def _declaration(self, parameter: Parameter) -> str:
        name = parameter.name
        if parameter.kind == "const":
            return f"const = {literal(self._entries[name])}"
        default = "none" if parameter.optional else self._stated(name) or parameter.default
        if parameter.access == "out" and not parameter.optional:
            default = (default or "0") if name in self._schedule.filled else None
        typed = replace(parameter, shape=tuple(map(self._dimension, parameter.shape))).type_text
        mode = "" if parameter.access == "in" else f"{parameter.access} "
        return mode + typed + (f" = {default}" if default else "")

    def _dimension(self, axis: Dimension) -> Dimension:
        return replace(axis, expression=axis.expression or self._stated(str(axis.name)))

    def _stated(self, name: str) -> Expression | None:
        """What `launch.constants` gives a size or a scalar: its formula, or else its value."""
        formula = self._launch.constants.get(name) if self._is_whole_op else None
        if formula is None or self._is_known(formula):
            return formula
        value = self._sample.scope[name]
        return Expression(value, formula.span, literal(value))

    def _is_known(self, formula: Expression) -> bool:
        return formula.names.keys() <= set(self._signature.names)

    def _conditions(self) -> Iterator[str]:
        if self._is_whole_op:
            yield from (each.text for each in self._spec.require if self._is_known(each))
        for name, entry in self._entries.items():
            parameter = self._signature.by_name.get(name)
            if parameter and parameter.optional:
                yield f"{name} is none" if entry is None else f"{name} is not none"
            elif name in self._signature.const_sizes or (parameter and parameter.kind == "const"):
                is_nan = isinstance(entry, float) and math.isnan(entry)
                yield f"{name} != {name}" if is_nan else f"{name} == {literal(entry)}"
        yield from self._schedule.require

    def _mentions(self, source: str, conditions: Sequence[str]) -> Iterator[str]:
        """For the inputs that these constants leave unused, which `tilery check` would report."""
        kernels = load_tile_text(source).kernels.values()
        used = {name for kernel in kernels for name in kernel.signature.by_name}
        texts = [text for x in self._schedule.launches for text in (*x.grid, *x.bind.values())]
        used.update(re.findall(r"\w+", " ".join([*texts, *conditions])))
        inputs = (p.name for p in self._signature.parameters if p.access == "in")
        yield from (f"{name} is not none" for name in inputs if name not in used)

    def _steps(self, kernels: Sequence[str]) -> Iterator[dict[str, Any]]:
        stated = {n: _bare(e.text) for n, e in self._launch.options.items() if self._is_known(e)}
        for name, launch in zip(kernels, self._schedule.launches, strict=True):
            settings = {
                "grid": [_bare(extent) for extent in launch.grid] or 1,
                **launch.options,
                **stated,
            }
            step = {"kernel": name, "bind": _Line(launch.bind), "launch": _Line(settings)}
            yield _without_empty(step)

    def _test(self, conditions: Sequence[str], folder: Path) -> dict[str, Any]:
        test = self._spec.test
        ranges = {n: ends for n, ends in test.ranges.items() if all(map(self._is_known, ends))}
        return {
            "reference": _function(test.reference, test.reference_span, folder),
            "inputs": _function(test.inputs, test.inputs_span, folder)
            or _Line({n: _relative(file, folder) for n, file in input_files(self._spec).items()}),
            "cases": [_Line(case) for case in self._cases(conditions)],
            "ranges": _Line(
                {name: [_bare(end.text) for end in ends] for name, ends in ranges.items()}
            ),
            "rtol": self._tolerance(test.rtol),
            "atol": self._tolerance(test.atol),
        }

    def _cases(self, conditions: Sequence[str]) -> list[dict[str, Any]]:
        """The call itself, and those of the spec's cases that the schedule also serves."""
        spec, sample, signature = self._spec, self._sample, self._signature
        formulas = [parse_expression(text, self._kernel.span) for text in conditions]
        scalars = [p.name for p in signature.parameters if p.kind == "scalar"]
        free = [name for name in signature.sizes if name not in signature.derived_sizes]
        own = {name: sample.scope[name] for name in free if not self._stated(name)}
        own |= {name: value for name, value in sample.values.items() if name in scalars}
        absent = {p.name: None for p in signature.parameters if self._entries[p.name] is None}
        absent = {name: None for name in absent if signature.by_name[name].is_array}
        fixed = {n: v for n, v in sample.values.items() if n not in (*signature.sizes, *scalars)}
        cases = [own | absent]
        for case in map(Scope.of, spec.test.cases):
            values = {name: case[name] for name in case if name in (*free, *scalars)} | absent
            with suppress(CallError):
                scope = Sample(spec, sample.device, fixed | values, {}).scope
                if values not in cases and all(each.evaluate(scope) for each in formulas):
                    cases.append(values)
        return [{name: _as_yaml(value) for name, value in case.items()} for case in cases]

    def _tolerance(self, formulas: Mapping[Any, Expression]) -> object:
        texts = {dtype: each.text for dtype, each in formulas.items() if self._is_known(each)}
        return texts.get(None) or _Line({str(dtype): text for dtype, text in texts.items()})


def _function(name: str | None, span: Span | None, folder: Path) -> str | None:
    """As a spec in `folder` names it."""
    if not (name and span):
        return None
    place, _, function = name.rpartition(":")
    # A module beside the spec would not be found from another folder.
    file = beside(Path(span.source.name).parent, place if place.endswith(".py") else f"{place}.py")
    return f"{_relative(file, folder)}:{function}" if file.exists() else name


def _bare(text: str) -> int | str:
    """An expression, without quotes if it is a whole number."""
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text


def _as_yaml(value: object) -> object:
    return value if isinstance(value, int) else literal(value)


def _relative(path: Path, folder: Path) -> str:
    path, folder = path.resolve(), folder.resolve()
    # No relative path leads to another drive.
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()


def _without_empty(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value}


class _Line(dict[str, Any]):
    """A mapping that is written on one line."""


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """PyYAML leaves `1e5` bare, which a spec would read as a number."""
        style = '"' if re.fullmatch(r"[-+.0-9][\w.+-]*", data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_line(self, data: _Line) -> yaml.MappingNode:
        return self.represent_mapping("tag:yaml.org,2002:map", data, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(_Line, _Dumper.represent_line)
