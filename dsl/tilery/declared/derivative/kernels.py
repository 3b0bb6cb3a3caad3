"""Gives a gradient's bodies their signatures, which are made of the forward kernel's parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from tilery.declared.derivative.gradient import gradient_of
from tilery.declared.derivative.refusals import no_rule
from tilery.declared.derivative.saving import formula
from tilery.declared.derivative.statements import Body, bodies_of
from tilery.declared.graph import Array, Graph, Scalar, walk
from tilery.frontend.formatting import format_source
from tilery.frontend.signature import Parameter, Signature
from tilery.language.limits import UNROLLING_HINT
from tilery_compiler.diagnostics import CallError, Source, Span
from tilery_compiler.ir.types import I64

_WIDTH = 100


@dataclass(frozen=True)
class Derived:
    """The kernels of a gradient, which run in order. The last writes the gradients."""

    forward: Signature
    #: What the name of a gradient starts with.
    prefix: str
    wanted: Sequence[str]
    bodies: Sequence[Body]
    span: Span
    #: A forward pass that also writes the residuals which the bodies read.
    saving: Body | None = None

    def names(self, name: str) -> list[str]:
        return [*(f"{name}_step{n}" for n in range(1, len(self.bodies))), name]

    def text(self, name: str) -> str:
        parts = [helper for body in self.bodies for helper in body.helpers]
        for own, body in zip(self.names(name), self.bodies, strict=True):
            parameters = self.parameters(body.reads, body.scratch or None)
            parts.append(kernel_text(own, parameters, body.lines))
        return formatted("\n\n".join(parts))

    def saving_text(self, name: str) -> str:
        assert self.saving
        residuals = (f"out {own}: {self._type(x)}" for own, x in self.saving.scratch.items())
        parameters = [*map(str, self.forward.parameters), *residuals]
        return formatted(kernel_text(name, parameters, self.saving.lines))

    @property
    def reads(self) -> list[str]:
        """What the kernels together need of the forward call, with the outputs' gradients."""
        scratch = self._scratch
        sizes = (
            x for array in scratch.values() for x in walk(array.shape) if isinstance(x, Scalar)
        )
        names = (name for body in self.bodies for name in body.reads if name not in scratch)
        return [*names, *(size.name for size in sizes)]

    @property
    def _scratch(self) -> dict[str, Array]:
        return {
            name: array
            for body in (*self.bodies, self.saving)
            if body
            for name, array in body.scratch.items()
        }

    def parameters(
        self,
        reads: Iterable[str],
        writes: Collection[str] | None = None,
        *,
        keeps_optional: bool = False,
    ) -> list[str]:
        """Of a kernel that writes some scratch, or else the gradients."""
        forward, scratch = self.forward, self._scratch
        used = {name.partition(".")[0] for name in reads}
        given = [p for p in forward.parameters if p.kind == "array"]
        arrays = [_as(p, p.name, "in") for p in given if p.name in used]
        if keeps_optional:
            arrays = [replace(p, optional=forward.by_name[p.name].optional) for p in arrays]
        adjoints = (_as(p, self.prefix + p.name, "in") for p in given if p.access == "out")
        arrays += (p for p in adjoints if p.name in used)
        wanted = self.wanted if writes is None else ()
        arrays += (_as(p, self.prefix + p.name, "out") for p in given if p.name in wanted)
        for axis in (axis for p in arrays for axis in p.shape if axis.expression):
            used.update(axis.expression.names if axis.expression else ())
        own = [(name, "") for name in scratch if name in used]
        own += [(name, "out ") for name in writes or ()]
        used.update(x.name for n, _ in own for x in walk(scratch[n].shape) if isinstance(x, Scalar))
        named = {axis.name for p in arrays for axis in p.shape}
        named |= {axis.solves for p in arrays if p.access == "in" for axis in p.shape}
        values = [p for p in forward.parameters if p.kind != "array" and p.name in used]
        return [
            *(str(p) for p in arrays if p.access == "in"),
            *(str(replace(p, default=None)) for p in values),
            *(f"{name}: i64" for name in forward.sizes if name in used and name not in named),
            *(f"{access}{name}: {self._type(scratch[name])}" for name, access in own),
            *(str(p) for p in arrays if p.access == "out"),
        ]

    def _type(self, array: Array) -> str:
        if None in (sizes := [*map(formula, array.shape)]):
            what = "a loop that carries a value, unless sizes and integers give its trips,"
            raise no_rule(what, self.span)
        return f"{array.dtype}[{', '.join(map(str, sizes))}]"


def _as(parameter: Parameter, name: str, access: str) -> Parameter:
    """An input that is broadcast has a gradient of the full shape, which its caller sums."""
    shape = tuple(replace(x, broadcasts=x.broadcasts and access == "in") for x in parameter.shape)
    return replace(parameter, name=name, access=access, shape=shape, default=None, optional=False)


def derive(
    graph: Graph, signature: Signature, wanted: Sequence[str], prefix: str, *, saves: bool = False
) -> Derived:
    """The gradient with respect to the `wanted` inputs. Raises `CallError` where it has no rule."""
    arrays = [p.name for p in signature.parameters if p.kind == "array"]
    taken = [*signature.by_name, *signature.sizes, *signature.type_variables]
    taken += (prefix + name for name in arrays)
    try:
        gradient = gradient_of(
            graph, wanted, (Scalar(I64, name) for name in signature.sizes), prefix, saves=saves
        )
        bodies, saving = bodies_of(gradient, prefix, taken)
    except RecursionError:
        message = f"the gradient of `{graph.name}` nests operations too deeply for Python's stack"
        raise CallError("no-gradient", message, graph.span, help=UNROLLING_HINT) from None
    # A kernel makes its results like its first array, so it must take one.
    adjoints = [prefix + array.name for array in graph.outputs if array.dtype.is_float]
    for body in bodies:
        if not any(name in body.reads for name in (*arrays, *adjoints)):
            body.reads.extend(adjoints[:1])
    return Derived(signature, prefix, wanted, bodies, graph.span, saving)


def free_prefix(names: Mapping[str, object], usual: str) -> str:
    """`usual`, unless a gradient would then have a parameter's name, as in a second derivative."""
    prefixes = (usual if n == 1 else f"{usual[:-1]}{n}_" for n in count(1))
    return next(x for x in prefixes if not any(x + name in names for name in names))


def kernel_text(name: str, parameters: Sequence[str], lines: Iterable[str]) -> str:
    head = f"kernel {name}({', '.join(parameters)}) {{"
    if len(head) > _WIDTH:
        head = "\n".join([f"kernel {name}(", *(f"{each}," for each in parameters), ") {"])
    return "\n".join([head, *lines, "}"])


def formatted(text: str) -> str:
    return format_source(Source("<gradient>", text + "\n"))
