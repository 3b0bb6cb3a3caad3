"""The text of one LLVM function: its names, its nested scopes, and the branches between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

FLOATS = ("half", "bfloat", "float", "double")
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}


def type_text(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


@cache
def bit_width(element: str) -> int:
    return _BITS.get(element) or int(element[1:])


@dataclass(eq=False)
class LineScope:
    """The lines of a loop, a branch or the function. They join the parent's when it closes."""

    depth: int
    #: The outermost scope into which pure instructions may move from here.
    floor: int
    lines: list[str] = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False, slots=True)
class LlvmValue:
    text: str
    element: str
    #: 0 for a scalar.
    lanes: int
    scope: LineScope
    #: The number in every lane of a constant: signed for integers, 0 or 1 for `i1`.
    number: int | float | None = None

    def __str__(self) -> str:
        return f"{type_text(self.element, self.lanes)} {self.text}"

    @property
    def type(self) -> str:
        return type_text(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    @property
    def bits(self) -> int:
        return bit_width(self.element)


class BlockWriter:
    def __init__(self) -> None:
        self._names = itertools.count()
        self._scopes = [LineScope(0, 0)]
        self._allocations: list[str] = []
        #: The two flags that each of these is the `and` of.
        self._conjunctions: dict[LlvmValue, tuple[LlvmValue, LlvmValue]] = {}
        #: Follows each new instruction: its source position, as metadata.
        self.suffix = ""

    def finish(self, header: str, last_line: str) -> str:
        """The function's text, given all that stands before its opening brace."""
        (scope,) = self._scopes
        lines = [*self._allocations, *scope.lines, last_line]
        body = "\n".join(line if line.endswith(":") else f"  {line}" for line in lines)
        return f"{header} {{\nentry:\n{body}\n}}\n"

    def line(self, text: str) -> None:
        """An instruction without a result, written here."""
        self._scopes[-1].lines.append(text if text.endswith(":") else text + self.suffix)

    def _name(self) -> str:
        return f"%v{next(self._names)}"

    def _label(self) -> str:
        return f"b{next(self._names)}"

    def _branch(self, condition: LlvmValue, yes: str, no: str, rarely: bool, usually: bool) -> None:
        """The weights keep a rare side out of line, and from taking registers from the other."""
        if usually and (parts := self._conjunctions.get(condition)):
            # A branch that is not taken costs less than joining two flags.
            self._branch(parts[0], rest := self._label(), no, rarely, usually)
            self.line(f"{rest}:")
            self._branch(parts[1], yes, no, rarely, usually)
            return
        odds = "i32 1, i32 2000" if rarely else "i32 2000, i32 1"
        weights = f', !prof !{{!"branch_weights", {odds}}}' if rarely or usually else ""
        self.line(f"br {condition}, label %{yes}, label %{no}{weights}")

    @contextmanager
    def _nested(self, *, hoist: bool) -> Iterator[list[str]]:
        depth = len(self._scopes)
        scope = LineScope(depth, self._scopes[-1].floor if hoist else depth)
        self._scopes.append(scope)
        yield scope.lines
        scope.is_open = False
        self._scopes.pop()
        self._scopes[-1].lines += scope.lines

    @contextmanager
    def section(self) -> Iterator[None]:
        """Straight-line code out of which nothing moves."""
        with self._nested(hoist=False):
            yield

    @contextmanager
    def when(
        self, condition: LlvmValue, *, rarely: bool = False, usually: bool = False
    ) -> Iterator[None]:
        if condition.number == 1:
            yield
            return
        body, end = self._label(), self._label()
        with self._nested(hoist=False) as lines:
            self._branch(condition, body, end, rarely, usually)
            lines.append(f"{body}:")
            yield
            lines += [f"br label %{end}", f"{end}:"]

    def branch(self, condition: LlvmValue, yes: Callable[[], None], no: Callable[[], None]) -> None:
        first, second, end = self._label(), self._label(), self._label()
        self.line(f"br {condition}, label %{first}, label %{second}")
        for start, side in ((first, yes), (second, no)):
            with self._nested(hoist=False) as lines:
                lines.append(f"{start}:")
                side()
                lines.append(f"br label %{end}")
        self.line(f"{end}:")

    @contextmanager
    def repeat(self, *, hoist: bool = False) -> Iterator[Callable[[LlvmValue], None]]:
        """An endless loop. What it gives leaves the loop unless its argument is true."""
        head, end = self._label(), self._label()

        def go_on_if(condition: LlvmValue) -> None:
            rest = self._label()
            self.line(f"br {condition}, label %{rest}, label %{end}")
            self.line(f"{rest}:")

        with self._nested(hoist=hoist) as lines:
            lines += [f"br label %{head}", f"{head}:"]
            yield go_on_if
            lines += [f"br label %{head}", f"{end}:"]

    def leave(self, last_line: str) -> None:
        """Ends the current block with a `ret`; what follows in this scope is never reached."""
        self.line(last_line)
        self.line(f"{self._label()}:")
