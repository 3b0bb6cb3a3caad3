"""From a kernel, a specialisation and a target to compiled code. Calls lower nowhere else.

The disk cache has two entries for a variant. The driver keeps the code under a digest of the IR.
Here a note, under the source and the specialisation, holds that digest and what the lowering read
from Python. While those reads give the same, the code is found without lowering the kernel again.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tilery_grammar

from tilery.arrays.values import identity, shown
from tilery.frontend.definitions import Definition
from tilery.frontend.dependencies import Dependencies
from tilery.frontend.ir_kernel import IRKernel
from tilery.frontend.python_kernel import AnyKernel, PythonKernel
from tilery.frontend.specialization import Runtime, Shaped, Specialization
from tilery.plan.freshness import Indescribable, SourceWatch, ValueDescriber
from tilery.specfile.model import Spec
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.backend import FIRST_STAGE, Executable, Options
from tilery_compiler.backend.target import target_named
from tilery_compiler.cache import code_digest, current_cache, digest
from tilery_compiler.driver import Compilation, options_for, setting_digest
from tilery_compiler.forks import new_lock
from tilery_compiler.ir.core import Function, Promise
from tilery_compiler.settings import flag


@dataclass(frozen=True)
class Policy:
    """What `jit` is told about a kernel's variants."""

    version: str = ""
    unspecialized: frozenset[str] = frozenset()
    unaligned: frozenset[str] = frozenset()
    debug: bool = False
    #: Called before each new variant is made. It may raise.
    approve: Callable[[Specialization, str, Options], None] | None = None


class Variant:
    """A kernel for one specialisation. Its stages are made when first needed."""

    def __init__(
        self, specialization: Specialization, compilation: Compilation, written: frozenset[int]
    ) -> None:
        self.specialization, self.compilation = specialization, compilation
        #: The places, among the arguments of a launch, of the pointers that it may write through.
        self.written = written
        self._executable: Executable | None = None
        self._lock = new_lock()

    @property
    def executable(self) -> Executable:
        if self._executable is None:
            with self._lock:
                self._executable = self.compilation.executable
        return self._executable


def written_by(function: Function) -> frozenset[int]:
    written = MemoryAnalysis(function).written()
    return frozenset(place for place, param in enumerate(function.params) if param in written)


class Variants:
    """The variants of one kernel. Each is made once, whichever threads ask for it."""

    #: Whether calls are held against the promises of one variant, and so must tell their divisors.
    is_pinned = False

    def __init__(
        self,
        kernel: Definition | AnyKernel,
        policy: Policy | None = None,
        origin: Definition | None = None,
    ) -> None:
        self.kernel = kernel.function if isinstance(kernel, PythonKernel) else kernel
        #: The kernel that the user wrote: this one, or a declared one whose schedule has it.
        self.origin = origin or self.kernel
        self.policy = policy or Policy()
        self.watch = SourceWatch()
        self._made: dict[Hashable, Variant] = {}
        self._lock = new_lock()

    def __len__(self) -> int:
        return len(self._made)

    def get(
        self, specialization: Specialization, target: str, options: Options | None = None
    ) -> Variant:
        options = options_for(target, options or Options())
        key = target, options, identity(specialization)
        with self._lock:
            if key not in self._made:
                if self.policy.approve:
                    self.policy.approve(specialization, target, options)
                if self._made and is_explaining():
                    self._explain(describe_variant(specialization, target, options))
                self._made[key] = self._make(specialization, target, options)
            return self._made[key]

    def _make(self, specialization: Specialization, target: str, options: Options) -> Variant:
        describer, disk = ValueDescriber(), current_cache()
        lowered = partial(self._lower, specialization, options)
        compile_from = partial(Compilation, target, options=options, version=self.policy.version)
        try:
            note_key = self._note_key(describer, specialization, target, options)
        except Indescribable:
            note_key = None
        if note_key and (data := disk.get(note_key)):
            note, follower = json.loads(data), describer.copy()
            if (dependencies := follower.follow(note["trail"])) is not None:
                self.watch.add(dependencies, follower.owners)
                given = {FIRST_STAGE: lambda: lowered(Dependencies())}
                compilation = compile_from(given, key=note["key"])
                return Variant(specialization, compilation, frozenset(note["written"]))

        dependencies = Dependencies()
        given = {FIRST_STAGE: partial(lowered, dependencies)}
        compilation = compile_from(given)
        written = written_by(compilation.function())
        self.watch.add(dependencies, dependencies.definitions)
        if note_key:
            with suppress(Indescribable):
                trail = describer.trail(dependencies)
                note = {"trail": trail, "key": compilation.key, "written": sorted(written)}
                disk.put(note_key, json.dumps(note).encode())
        return Variant(specialization, compilation, written)

    def _note_key(
        self,
        describer: ValueDescriber,
        specialization: Specialization,
        target: str,
        options: Options,
    ) -> str | None:
        if target_named(target).interprets:
            return None
        return digest(
            *(front_end_digest(), self.policy.version, repr(self.policy.debug)),
            setting_digest(target, options),
            describer.describe((self.kernel, *specialization.items())),
        )

    def _lower(
        self, specialization: Specialization, options: Options, dependencies: Dependencies
    ) -> Function:
        if isinstance(self.kernel, IRKernel):
            return self.kernel.specialized(specialization)
        from tilery.frontend.lowering import lower

        debug = options.debug or self.policy.debug
        return lower(
            self.kernel,
            specialization,
            dependencies=dependencies,
            debug=debug,
            dot_precision=options.dot_precision,
        )

    def _explain(self, new: dict[str, str]) -> None:
        def differences(variant: Variant) -> list[str]:
            compilation = variant.compilation
            old = describe_variant(variant.specialization, compilation.target, compilation.options)
            return [
                f"`{name}` was {old.get(name, 'absent')}, and is {fact}"
                for name, fact in new.items()
                if old.get(name) != fact
            ]

        fewest = min(map(differences, self._made.values()), key=len)
        explain(self.kernel.name, "; ".join(fewest) or "a constant is another object")


def variants_of(spec: Spec) -> dict[AnyKernel, Variants]:
    """New ones for each of its kernels."""
    kernels = (*(step.kernel for step in spec.steps), spec.declared)
    return {kernel: Variants(kernel) for kernel in kernels if kernel}


def front_end_digest() -> str:
    """Stands for the code that lowers kernels."""
    grammar = Path(tilery_grammar.__file__).parent
    return digest(code_digest(Path(__file__).parents[1]), code_digest(grammar), sys.version)


def is_explaining() -> bool:
    return flag("TILERY_EXPLAIN")


def explain(name: str, reason: str) -> None:
    sys.stderr.write(f"tilery: compiling `{name}` again: {reason}\n")


def describe_variant(
    specialization: Specialization, target: str, options: Options
) -> dict[str, str]:
    entries = {"target": target, **asdict(options), **specialization}
    return dict(fact for name, entry in entries.items() for fact in _facts_of(name, entry))


def _facts_of(name: str, entry: Any) -> Iterator[tuple[str, str]]:
    match entry:
        case Shaped(pointer, sizes, strides):
            yield from _facts_of(name, pointer)
            yield from _facts_of(f"{name}.shape", sizes)
            yield from _facts_of(f"{name}.strides", strides)
        case tuple() if entry:
            for place, part in enumerate(entry):
                yield from _facts_of(f"{name}[{place}]", part)
        case Runtime(element, Promise(multiple_of, low, high, distinct)):
            notes = [f"equal to {low}"] if low is not None and low == high else []
            notes += [f"from {low} to {high}"] if low is not None and low != high else []
            notes += [f"a multiple of {multiple_of}"] if multiple_of > 1 else []
            notes += ["may overlap"] if element.kind == "pointer" and not distinct else []
            yield name, f"{element} ({', '.join(notes)})" if notes else str(element)
        case _:
            yield name, shown(entry)
