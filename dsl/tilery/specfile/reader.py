"""Turns a spec's file into a `Spec`.

The checks come in rounds: YAML, structure, expressions and kernels, then names. A round reports
all that it finds, and the next one runs on what can be made of the rest.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tilery.frontend.expressions import Expression
from tilery.frontend.fragments import parse_expression, parse_parameter
from tilery.frontend.signature import Parameter, Signature
from tilery.frontend.tile_file import TileFile, TileKernel, load_tile_file
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language import limits
from tilery.specfile.document import YamlNode, parse_document
from tilery.specfile.heuristics import heuristic_findings, with_heuristic
from tilery.specfile.launches import launch_findings, launch_of
from tilery.specfile.meaning import meaning_findings
from tilery.specfile.model import DEVICES, OPTIONS, Launch, Spec, Step, Testing, Tune
from tilery.specfile.origins import Origin, beside
from tilery.specfile.python_files import PythonFile
from tilery.specfile.schema import check_structure
from tilery.specfile.tuned import parse_tuning, tuned_as, tuning_sources
from tilery.tiling.heuristic import Heuristic
from tilery_compiler.diagnostics import (
    Diagnostic,
    Span,
    SpecError,
    TileryError,
    as_error,
    did_you_mean,
)
from tilery_compiler.ir.types import F32, DType


def load_spec(
    path: str | os.PathLike[str], origin: Origin | None = None, kernel: str | None = None
) -> Spec:
    """Raises the first finding. If a declared `kernel` is named, `path` is its `.tile` file."""
    if kernel is not None:
        origin = origin or Origin()
        return declared_spec(kernel_named(load_tile_file(path, None, origin.read), kernel), origin)
    reader = SpecReader(origin)
    spec = reader.read(Path(path))
    if spec is None:
        raise reader.errors[0]
    return spec


def declared_spec(kernel: TileKernel, origin: Origin | None) -> Spec:
    """That of a declared kernel alone, with the tuning files that `origin` has beside it."""
    path = tuned_as(Path(kernel.file.source.name), kernel.name)
    sources = tuning_sources(path, origin) if origin else ()
    return replace(Spec.of_kernel(kernel), tunings={m: parse_tuning(s) for m, s in sources})


def kernel_named(file: TileFile, name: str, span: Span | None = None) -> TileKernel:
    if name not in file.kernels:
        known = f"it has {', '.join(file.kernels) or 'none'}"
        hint = did_you_mean(name, file.kernels) or f"{known}; name one with `kernel:`"
        message = f"`{file.source.name}` has no kernel `{name}`"
        raise SpecError("unknown-kernel", message, span, help=hint)
    return file.kernels[name]


class SpecReader:
    """Reads one spec, and gathers every finding short of compiling its kernels."""

    def __init__(self, origin: Origin | None = None, forwards: tuple[str, ...] = ()) -> None:
        self._origin = origin or Origin()
        #: The specs whose `backward` led here.
        self._forwards = forwards
        self.errors: list[TileryError] = []
        #: Those that the spec names, even if it has errors.
        self.kernels: list[object] = []

    def read(self, path: Path, named_at: Span | None = None) -> Spec | None:
        """None if there are errors."""
        with self._recorded():
            document = parse_document(self._origin.read(path, named_at, SpecError))
            root, findings = check_structure(document)
            self._report(findings)
            if root is None or (spec := self._spec(root, path.parent)) is None:
                return None
            if backward := root.get("backward"):
                spec = replace(spec, backward=self._backward(backward, path))
            findings = meaning_findings(spec, root)
            # What could not be read may be what uses a name.
            self._report([f for f in findings if f.code != "spec-unused" or not self.errors])
            tunings = {}
            if any(launch.tune for step in spec.steps for launch in step.launches.values()):
                tunings = {m: parse_tuning(s) for m, s in tuning_sources(path, self._origin)}
            return None if self.errors else replace(spec, tunings=tunings)
        return None

    def _report(self, findings: list[Diagnostic]) -> None:
        self.errors += (as_error(found, SpecError) for found in findings)

    @contextmanager
    def _recorded(self) -> Iterator[None]:
        try:
            yield
        except TileryError as error:
            if all(error.diagnostic != known.diagnostic for known in self.errors):
                self.errors.append(error)

    def _spec(self, root: YamlNode, folder: Path) -> Spec | None:
        file = self._source(root.value["source"], folder)
        parameters = self._parameters(root.entries("params"))
        if isinstance(file, PythonFile) and root.get("params") is None:
            message = "a Python kernel has raw pointers, so its spec needs the key `params`"
            hint = "give the op's arrays under `params`, and pass them on under `bind`"
            raise SpecError("spec-missing-key", message, root.value["source"].span, help=hint)
        op = {parameter.name: parameter for parameter in parameters}
        found = [self._step(node, file, op) for node in root.listed("steps") or [root]]
        steps = tuple(filter(None, found))
        self.kernels += (step.kernel for step in steps)
        require = tuple(map(self._expression, root.listed("require")))
        test = self._testing(root)
        if len(steps) < len(found) or len(parameters) < len(root.entries("params")):
            return None
        has_params = root.get("params") is not None
        signature = Signature(parameters, SpecError) if has_params else steps[0].kernel.signature
        nodes = root.listed("steps") or [root]
        found = [self._completed(s, node, signature) for s, node in zip(steps, nodes, strict=True)]
        if len(steps := tuple(filter(None, found))) < len(found):
            return None
        types = {
            key: tuple(DTYPES_BY_NAME[node.value] for node in root.value["types"].listed(key))
            for key in root.entries("types")
        }
        doc = root.get("doc")
        text = (doc.value or "").strip() if doc else ""
        name = root.value["name"]
        spec = Spec(name.value, name.span, signature, steps, text, types, require, test)
        return replace(spec, declared=self._declared(root.get("declared"), file))

    def _declared(
        self, node: YamlNode | None, file: TileFile | PythonFile | None
    ) -> TileKernel | None:
        if node is None:
            return None
        with self._recorded():
            kernel = (
                kernel_named(file, node.value, node.span) if isinstance(file, TileFile) else None
            )
            if kernel and kernel.axes:
                return kernel
            message = f"`{node.value}` is no declared kernel"
            hint = "name one that has an `axis` statement, in the `.tile` file under `source`"
            raise SpecError("spec-backward", message, node.span, help=hint)
        return None

    def _backward(self, node: YamlNode, forward: Path) -> Spec | None:
        path = beside(forward.parent, str(node.value))
        forwards = (*self._forwards, os.path.normpath(forward))
        if os.path.normpath(path) in forwards:
            message = f"`backward` leads in a circle back to `{path.name}`"
            self._report([Diagnostic("spec-cycle", message, node.span)])
            return None
        if len(forwards) >= limits.IMPORT_DEPTH:
            what = "the depth of `backward` specs"
            raise limits.exceeded(what, limits.IMPORT_DEPTH, node.span, error=SpecError)
        reader = SpecReader(self._origin, forwards)
        spec = reader.read(path, node.span)
        self.errors += reader.errors
        return spec

    def _source(self, node: YamlNode, folder: Path) -> TileFile | PythonFile | None:
        with self._recorded():
            if node.value.lower().endswith(".py"):
                return PythonFile(self._origin.read(beside(folder, str(node.value)), node.span))
            return load_tile_file(beside(folder, str(node.value)), node.span, self._origin.read)
        return None

    def _step(
        self, node: YamlNode, file: TileFile | PythonFile | None, op: Mapping[str, Parameter]
    ) -> Step | None:
        launches = {device: self._launch(launch_of(node), device) for device in DEVICES}
        bind = self._formulas(node.entries("bind"))
        name = node.get("kernel") or node.value["name"]
        with self._recorded():
            if isinstance(file, PythonFile):
                return Step(file.kernel(name.value, name.span, bind, op), launches, bind)
            return Step(kernel_named(file, name.value, name.span), launches, bind) if file else None
        return None

    def _launch(self, node: YamlNode, device: str) -> Launch:
        override = YamlNode(node.entries(device), node.span)
        settings = node.value | override.value
        return Launch(
            tuple(map(self._expression, override.listed("grid") or node.listed("grid"))),
            self._formulas(node.entries("constants") | override.entries("constants")),
            self._formulas({name: settings[name] for name in OPTIONS if name in settings}),
            self._tune(settings["tune"]) if "tune" in settings else None,
            tiles=self._formulas(node.entries("tiles") | override.entries("tiles")),
            prefers_declared=bool((wish := settings.get("prefer_declared")) and wish.value),
            when=self._expression(settings["when"]) if "when" in settings else None,
        )

    def _completed(self, step: Step, node: YamlNode, op: Signature) -> Step | None:
        """With what the step's `launch` leaves open."""
        if findings := list(launch_findings(step, node)):
            self._report(findings)
            return None
        if step.is_declared:
            return step.with_free_tuning(op)
        return self._advised(step, launch_of(node).get("heuristic"), op)

    def _advised(self, step: Step, node: YamlNode | None, op: Signature) -> Step | None:
        if node is None:
            return step
        if findings := list(heuristic_findings(node)):
            self._report(findings)
            return None
        plain = ("kind", "hint", "splits", "one_per_thread")
        arrays = (p.element for p in step.kernel.signature.arrays)
        known = len(self.errors)
        heuristic = Heuristic(
            span=node.key or node.span,
            blocks=self._formulas(node.entries("blocks")),
            reduce=self._formulas(node.entries("reduce")),
            batch=tuple(map(self._expression, node.listed("batch"))),
            width=self._expression(width) if (width := node.get("width")) else None,
            element=next(filter(None, arrays), F32),
            **{key: node.value[key].value for key in plain if key in node.value},
        )
        if len(self.errors) > known:
            return None
        launches = {d: with_heuristic(x, heuristic, d, op) for d, x in step.launches.items()}
        return replace(step, launches=launches)

    def _tune(self, node: YamlNode) -> Tune:
        space = YamlNode(node.entries("space"), node.span)
        return Tune(
            tuple(map(self._expression, node.listed("key"))),
            {
                name: tuple(map(self._expression, space.listed(name) or [values]))
                for name, values in node.entries("space").items()
            },
        )

    def _parameters(self, entries: Mapping[str, YamlNode]) -> list[Parameter]:
        parameters = []
        for name, node in entries.items():
            with self._recorded():
                parameters.append(parse_parameter(name, node.value, node.span))
        return parameters

    def _testing(self, root: YamlNode) -> Testing:
        node = YamlNode(root.entries("test"), root.span)
        reference, inputs = node.get("reference"), node.get("inputs")
        maker = inputs if inputs and isinstance(inputs.value, str) else None
        files = {} if maker else node.entries("inputs")
        return Testing(
            reference.value if reference else None,
            reference.span if reference else None,
            tuple(self._formulas(case.value or {}) for case in node.listed("cases")),
            {
                name: (self._expression(ends.value[0]), self._expression(ends.value[1]))
                for name, ends in node.entries("ranges").items()
            },
            self._tolerance(node.get("rtol")),
            self._tolerance(node.get("atol")),
            maker.value if maker else None,
            maker.span if maker else None,
            {name: (file.value, file.span) for name, file in files.items()},
        )

    def _tolerance(self, node: YamlNode | None) -> dict[DType | None, Expression]:
        if node is None:
            return {}
        if isinstance(node.value, dict):
            return {DTYPES_BY_NAME[name]: e for name, e in self._formulas(node.value).items()}
        return {None: self._expression(node)}

    def _formulas(self, entries: Mapping[str, YamlNode]) -> dict[str, Expression]:
        return {name: self._expression(node) for name, node in entries.items()}

    def _expression(self, node: YamlNode) -> Expression:
        if isinstance(node.value, str):
            with self._recorded():
                return parse_expression(node.value, node.span)
        return Expression(node.value, node.span, str(node.value).lower())
