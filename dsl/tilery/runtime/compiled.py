"""One variant of a kernel, as its user holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

from tilery.arrays.values import identity
from tilery.frontend.specialization import Runtime, Shaped, Specialization
from tilery.plan.variants import Variant, Variants
from tilery_compiler.backend import Options
from tilery_compiler.driver import Compilation

GridLike: TypeAlias = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
#: Takes a grid, and gives the function that takes the arguments.
GridLauncher: TypeAlias = Callable[[GridLike], Callable[..., None]]
#: `.get()` of its argument gives a dict about the launch.
LaunchHook: TypeAlias = Callable[[SimpleNamespace], object]

#: Triton's names for our stages.
_STAGE_ALIASES = {"source": "tile", "ttir": "optimized", "ttgir": "cuda", "llir": "llvm"}


class CompiledKernel:
    """Its code is loaded at the first launch."""

    #: Called around each launch of a bare kernel, and each call of an op.
    launch_enter_hook: ClassVar[LaunchHook | None] = None
    launch_exit_hook: ClassVar[LaunchHook | None] = None

    def __init__(
        self,
        name: str,
        variant: Variant,
        options: Options,
        launcher: Callable[[Variant], GridLauncher],
    ) -> None:
        self.name, self._variant, self._options = name, variant, options
        self._make_launcher = launcher
        #: The array arguments that it may write, by name, and whether each is a raw pointer.
        self._written: Mapping[str, bool] = {}

    def __repr__(self) -> str:
        return f"<{self.name} compiled for {self._variant.compilation.target}>"

    def __getitem__(self, grid: GridLike) -> Callable[..., None]:
        return self._launcher(grid)

    @cached_property
    def _launcher(self) -> GridLauncher:
        return self._make_launcher(self._variant)

    @property
    def asm(self) -> Mapping[str, str | bytes]:
        """Each stage by name, made when it is asked for."""
        return _Stages(self._variant.compilation)

    @property
    def hash(self) -> str:
        return self._variant.compilation.known_key

    @cached_property
    def metadata(self) -> SimpleNamespace:
        compilation, options = self._variant.compilation, self._options
        facts = {"name": self.name, "hash": self.hash, "target": compilation.target}
        usual = {"num_ctas": 1, "shared": 0, "seconds": compilation.seconds}
        return SimpleNamespace(**{**vars(options), **usual, **compilation.metadata, **facts})

    @property
    def n_regs(self) -> int:
        return self._variant.compilation.usage.get("n_regs", 0)

    @property
    def n_spills(self) -> int:
        return self._variant.compilation.usage.get("n_spills", 0)

    def _init_handles(self) -> None:
        """Loads the code now, under the name that Triton's users call for that."""
        _ = self._variant.executable


class _Stages(Mapping[str, str | bytes]):
    def __init__(self, compilation: Compilation) -> None:
        self._compilation, names = compilation, compilation.stage_names
        aliases = {alias: name for alias, name in _STAGE_ALIASES.items() if name in names}
        self._names = {name: name for name in names} | aliases

    def __getitem__(self, name: str) -> str | bytes:
        return self._compilation.text(self._names[name])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Pinned(Variants):
    """Gives one variant to every call that keeps its promises, and compiles for the others."""

    is_pinned = True

    def __init__(self, variants: Variants, variant: Variant) -> None:
        super().__init__(variants.kernel, variants.policy)
        self._variant = variant

    def get(
        self, specialization: Specialization, target: str, options: Options | None = None
    ) -> Variant:
        assumed = self._variant.specialization
        if all(_allows(assumed.get(name), entry) for name, entry in specialization.items()):
            return self._variant
        return super().get(specialization, target, self._variant.compilation.options)


def _allows(assumed: Any, actual: Any) -> bool:
    if type(assumed) is not type(actual):
        return False
    if isinstance(assumed, Runtime):
        return assumed.element == actual.element and bool(actual.promise.implies(assumed.promise))
    if isinstance(assumed, Shaped):
        return _allows(tuple(vars(assumed).values()), tuple(vars(actual).values()))
    if isinstance(assumed, tuple):
        return len(assumed) == len(actual) and all(map(_allows, assumed, actual))
    return identity(assumed) == identity(actual)
