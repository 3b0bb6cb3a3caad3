"""From a kernel, a specialisation and a target to compiled code. Nothing else compiles."""

from __future__ import annotations

import threading
from collections.abc import Hashable

from tilery.frontend.definitions import Definition
from tilery.frontend.lowering import lower
from tilery.frontend.specialization import Specialization
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.backend import Executable
from tilery_compiler.driver import FIRST_STAGE, Compilation


class Variant:
    """A kernel lowered for one specialisation. Its later stages are made when first needed."""

    def __init__(self, kernel: Definition, specialization: Specialization, target: str) -> None:
        function = lower(kernel, specialization)
        written = MemoryAnalysis(function).written()
        #: The places, among the arguments of a launch, of the pointers that it may write through.
        self.written = frozenset(i for i, param in enumerate(function.params) if param in written)
        self.compilation = Compilation(target, {FIRST_STAGE: function})
        self._executable: Executable | None = None
        self._lock = threading.Lock()

    @property
    def executable(self) -> Executable:
        if self._executable is None:
            with self._lock:
                self._executable = self.compilation.executable
        return self._executable


class Variants:
    """The variants of one kernel. Each is made once, whichever threads ask for it."""

    def __init__(self, kernel: Definition) -> None:
        self._kernel = kernel
        self._made: dict[Hashable, Variant] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._made)

    def get(self, specialization: Specialization, target: str) -> Variant:
        # Equality would confuse 1, 1.0 and True, and 0.0 with -0.0.
        key = target, repr(list(specialization.items()))
        with self._lock:
            if key not in self._made:
                self._made[key] = Variant(self._kernel, specialization, target)
            return self._made[key]
