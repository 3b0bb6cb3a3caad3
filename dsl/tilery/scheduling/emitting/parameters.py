"""The signature of an explicit kernel: what it takes, under which names."""

from __future__ import annotations

from collections.abc import Iterable

from tilery.declared.graph import Array, Const, Node, Scalar, walk
from tilery.scheduling.facts import formula
from tilery.scheduling.memory import Memory
from tilery.scheduling.names import Names
from tilery_compiler.ir.types import I64


class Parameters:
    """Of one explicit kernel. Arrays come first, since their sizes are names in the body."""

    def __init__(
        self,
        memory: Memory,
        names: Names,
        read: Iterable[Array],
        written: Iterable[Array],
        hidden: set[str],
    ) -> None:
        """`hidden` holds the names that the body needs for something else."""
        self._memory, self._names, self._hidden = memory, names, hidden
        self.bind: dict[str, str] = {}
        self._sizes: dict[Node, str] = {}
        self._scalars: dict[Scalar, str] = {}
        self._arrays: dict[str, str] = {}
        self._declarations: list[str] = []
        self._needed: list[Node] = []
        read, written = list(read), list(written)
        reads, writes = ({self._source(array) for array in each} for each in (read, written))
        for array in [*read, *written]:
            if (source := self._source(array)) not in self._arrays:
                self._declare(array, source in reads, source in writes)

    def _source(self, array: Array) -> str:
        base = self._memory.base(array)
        name = self._memory.snapshots.get(base, base).name
        return name if base is array else f"flatten({name}, {self._memory.bases[array][1]})"

    def _declare(self, array: Array, is_read: bool, is_written: bool) -> None:
        source = self._source(array)
        is_own = source.isidentifier() and source not in self._hidden
        name = source if is_own else self._names.fresh(array.name + "_flat" * ("(" in source))
        self._arrays[source] = name
        if not is_own:
            self.bind[name] = source
        if (base := self._memory.base(array)) is not array and base in self._memory.unmade:
            self._declare(base, is_read, is_written=True)  # A view needs an array.
        is_zeroed = self._memory.unmade.pop(array, None)
        is_new = is_zeroed is not None
        sizes = ", ".join(self._size(size, is_new=is_new) for size in array.shape)
        mode = "" if not is_written else "out " if is_new or not is_read else "inout "
        self._declarations.append(
            f"{mode}{name}: {array.dtype}[{sizes}]" + " = 0" * bool(is_zeroed)
        )

    def _size(self, size: Node, *, is_new: bool) -> str:
        if isinstance(size, Const):
            return str(size.value)
        if size in self._sizes:
            return self._sizes[size]
        is_named = isinstance(size, Scalar) and size.name.isidentifier() and size.name[0].isupper()
        if is_named and isinstance(size, Scalar) and size.dtype is I64:
            return self._sizes.setdefault(size, size.name)
        name = self._sizes[size] = self._names.fresh("Length")
        if not is_new:
            return name
        self._needed += (node for node in walk([size]) if isinstance(node, Scalar))
        return f"{name} = {formula(size)!r}"

    def array(self, array: Array) -> str:
        return self._arrays[self._source(array)]

    def size_name(self, node: Node) -> str | None:
        return self._sizes.get(node)

    def scalar(self, node: Scalar) -> str:
        if node not in self._scalars:
            is_own = node.name not in self._hidden
            self._scalars[node] = name = node.name if is_own else self._names.fresh(node.name)
            if not is_own:
                self.bind[name] = node.name
        return self._scalars[node]

    def declarations(self) -> list[str]:
        for node in self._needed:
            if isinstance(node, Scalar) and self._sizes.get(node) != node.name:
                self.scalar(node)
        scalars = (f"{name}: {node.dtype}" for node, name in self._scalars.items())
        return [*self._declarations, *scalars]
