"""The state of one lowering."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

from tilery.frontend.definitions import Definition
from tilery.frontend.dependencies import Dependencies, Dependency
from tilery.frontend.lowering.budget import LimitedBuilder
from tilery.frontend.lowering.observing import new_observation
from tilery.frontend.nodes import AxisDeclaration, span_of, text_at
from tilery.language import limits
from tilery.language.constants import plain
from tilery.language.context import INDEX_NAMES, Context, PaddingNotes
from tilery.language.math import fdiv
from tilery.language.operators import operate
from tilery.language.places import ArrayParameter
from tilery.language.values import Aggregate, is_runtime, tensor, type_text
from tilery_compiler.diagnostics import CompileError, Span, TileryError, called_from
from tilery_compiler.ir.core import Block
from tilery_compiler.ir.types import F32, DType

Variables: TypeAlias = dict[str, Any]

# Exits are hidden variables. Each flag is a bool, known now or at run time, and implies those
# before it: `continue` sets the first, `break` two, and `return` all.
SKIP, LEAVE, RETURNED = FLAGS = ("$skip", "$leave", "$returned")
RESULT = "$result"
#: The result on a path that runs off the end of a Python helper. Beside a value, it is 0.
UNSET = object()

#: What Python raises for a wrong argument.
_MISUSE = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


class NeedsF64(Exception):
    """An untyped float that was computed in f32 is wanted as an f64."""


@dataclass(eq=False)
class Path:
    """One way through a branch: its ops, and the variables at its end."""

    block: Block
    variables: Variables


@dataclass(eq=False)
class Fork:
    """An `if` whose op is not made yet. If one path has exited, the other is `open`."""

    condition: tensor
    span: Span
    outer: Block
    paths: tuple[Path, Path]
    open: Path | None = None


@dataclass(eq=False)
class Frame:
    """One call of a kernel or a helper."""

    definition: Definition
    caller: Span | None
    variables: Variables = field(default_factory=lambda: dict.fromkeys(FLAGS, False))
    #: The names that were declared `const`.
    constants: set[str] = field(default_factory=set)
    #: The names that were declared as axes.
    axes: dict[str, AxisDeclaration] = field(default_factory=dict)
    #: The names that a bare `name: tl.constexpr` has declared, and that are still to be set.
    announced: set[str] = field(default_factory=set)
    #: Why each name that a branch or a loop set is not there after it.
    vanished: dict[str, str] = field(default_factory=dict)
    #: The open forks of the innermost scope, outermost first.
    forks: list[Fork] = field(default_factory=list)
    #: The variables that `break` and `continue` hand on; None outside loops.
    loop_variables: Collection[str] | None = None


class Computation(NamedTuple):
    """Something that the kernel's source did with values, as opposed to the ops that came of it."""

    name: str
    operands: Sequence[object]
    result: object


class Lowering(Context):
    """The modules of this package are functions on this state, and recurse through its methods."""

    builder: LimitedBuilder
    #: If set, `stand_in` and `operator` give functions that decide all types themselves.
    is_declared: ClassVar[bool] = False
    #: Built-ins, which are also methods, beside those of every kernel.
    extra_builtins: ClassVar[Mapping[str, Callable[..., Any]]] = {}

    def __init__(
        self, kernel: Definition, dependencies: Dependencies, debug: bool, precision: DType | None
    ) -> None:
        self.builder = LimitedBuilder(Block(), kernel.span)
        self.dependencies = dependencies
        self.debug = debug
        self.padding = PaddingNotes()
        #: The type in which untyped floats are computed. Python kernels have none.
        self.precision = precision
        self.frames = [Frame(kernel, None)]
        #: The values of the files' constants that have been named.
        self.file_constants: dict[Definition, object] = {}
        self.recursive_calls = 0
        #: How many regions lie around the present place.
        self.depth = 0
        self._operands: Sequence[tuple[ast.AST, object]] = ()
        #: If set, gathers all that may have depended on a compile-time value.
        self.trace: list[Computation] | None = None
        self.observation = new_observation(kernel)

    def seen(self, node: ast.expr, value: Any) -> Any:
        if self.observation:
            self.observation.values.append((self.frame.definition, node, value))
        return value

    def traced(self, name: str, operands: Sequence[object], result: Any) -> Any:
        if self.trace is not None:
            self.trace.append(Computation(name, operands, result))
        return result

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Any: ...

    @abstractmethod
    def execute(self, body: Sequence[ast.stmt]) -> None: ...

    # What a declared kernel does otherwise.

    def stand_in(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        return builtin

    def operator(self, symbol: str) -> Callable[..., Any]:
        # A kernel's own `/` may be held to more than those within built-ins.
        return fdiv if symbol == "/" else partial(operate, symbol)

    def stored(self, target: ast.Subscript) -> Any:
        """What `target` assigns to a part of."""
        return self.evaluate(target.value)

    def promoted(self, x: tensor, other: tensor) -> tensor:
        """`x`, in a variable that holds `other` on another path."""
        return x

    def declare_axis(self, node: AxisDeclaration) -> None:
        kernel = self.frames[0].definition.name
        message = f"the axis `{node.target.id}` has no meaning in the explicit kernel `{kernel}`"
        hint = "a helper can declare axes only for a kernel that has an `axis` statement itself"
        raise self.error("axis-in-explicit", message, hint)

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def in_tile_source(self) -> bool:
        return self.frame.definition.language == "tile"

    @property
    def takes_axes(self) -> bool:
        """Whether the kernel is declared, or has no sign of being meant as explicit."""
        names = (x.id for x in ast.walk(self.frames[0].definition.node) if isinstance(x, ast.Name))
        return self.is_declared or {"program_id", "arange"}.isdisjoint(names)

    def elements_of(self, array: ArrayParameter) -> str:
        if not self.takes_axes:
            return super().elements_of(array)
        axes = {text_at(span_of(node.over)): name for name, node in self.frame.axes.items()}
        unused = (name for name in INDEX_NAMES if name not in self.frame.variables)
        indices, missing = [], []
        for size in array.size_names:
            if (name := axes.pop(size, None)) is None:
                missing.append(f"{(name := next(unused, '_'))} < {size}")
            indices.append(name)
        elements = f"`{array.name}[{', '.join(indices)}]`"
        needs_axes = missing and array.access != "local"
        return f"{elements} after `axis {', '.join(missing)}`" if needs_axes else elements

    def require_f64(self) -> None:
        if self.precision is F32:
            raise NeedsF64

    def span(self, node: ast.AST) -> Span:
        span, caller = span_of(node), self.frame.caller
        return span if caller is None else called_from(span, caller)

    def error(self, code: str, message: str, help: str | None = None) -> CompileError:
        labels = {
            self.span(node): type_text(value)
            for node, value in self._operands
            if isinstance(value, tensor | Aggregate | tuple)
        }
        return CompileError(code, message, self.builder.span, labels=labels, help=help)

    def error_at(
        self, node: ast.AST, code: str, message: str, help: str | None = None
    ) -> CompileError:
        return CompileError(code, message, self.span(node), help=help)

    @contextmanager
    def at(self, node: ast.AST, *operands: tuple[ast.AST, object]) -> Iterator[None]:
        """Places the ops made within, and any error, at `node`. Each operand has its node."""
        outer = self.builder.span, self._operands
        self.builder.span, self._operands = self.span(node), operands
        try:
            yield
        finally:
            self.builder.span, self._operands = outer

    @contextmanager
    def running_python(
        self, what: str, blamed: tuple[type[Exception], ...] = _MISUSE
    ) -> Iterator[None]:
        """Reports what Python raises within as a mistake in the present operation."""
        try:
            yield
        except TileryError as error:
            found = error.diagnostic
            if found.span is not None:
                raise
            raise self.error(found.code, found.message, found.help) from None
        except RecursionError:
            raise
        except blamed as error:
            raise self.error("bad-constant", f"cannot compute {what}: {error}") from error

    def read_from_python(self, owner: object, name: str, read: Callable[[], object]) -> Any:
        """A value that may be different at a later launch."""
        value = plain(read())
        if not (self.in_tile_source or is_runtime(value)):
            self.dependencies.reads[id(owner), name] = Dependency(name, value, read)
        return value

    def descend(self, block: Block) -> None:
        """Goes on inside a region."""
        self.builder.block = block
        self.depth += 1
        if self.depth > limits.REGION_DEPTH:
            what = "the nesting of branches, loops and calls"
            raise limits.exceeded(what, limits.REGION_DEPTH, self.builder.span)

    def ascend(self, outer: Block) -> None:
        self.builder.block = outer
        self.depth -= 1

    @contextmanager
    def region(self) -> Iterator[Block]:
        outer, block = self.builder.block, Block()
        self.descend(block)
        yield block
        self.ascend(outer)
