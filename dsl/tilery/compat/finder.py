"""The import hook behind `install`."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from tilery.compat.aliases import BORROWED, FACADES, MODULES, RESERVES, TRITON_VERSION


class Facade(ModuleType):
    """A module of Triton's whose names have several homes here. Each is fetched on first use."""

    def __getattr__(self, name: str) -> Any:
        names, inner = FACADES[self.__name__], f"{self.__name__}.{name}"
        if name in names:
            return vars(self).setdefault(name, pkgutil.resolve_name(names[name]))
        if not name.startswith("__") and (inner in FACADES or _ours(inner)):
            return importlib.import_module(inner)
        raise AttributeError(f"Tilery's stand-in for `{self.__name__}` has no `{name}`")

    def __setattr__(self, name: str, value: object) -> None:
        # Importing `triton.runtime.driver` must not hide the object of that name in its parent.
        is_inner = isinstance(value, Facade) and value.__name__ == f"{self.__name__}.{name}"
        if not (is_inner and name in FACADES[self.__name__]):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *FACADES[self.__name__]]


def _ours(name: str) -> str | None:
    """The module of ours that is the module `name` of Triton's, if there is one."""
    prefixes = [prefix for prefix in MODULES if f"{name}.".startswith(f"{prefix}.")]
    if not prefixes:
        return None
    prefix = max(prefixes, key=len)
    ours = MODULES[prefix] + name.removeprefix(prefix)
    return ours if importlib.util.find_spec(ours) else None


class _Borrower(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if reserve := RESERVES.get(module.__name__):
            vars(module)["__getattr__"] = partial(getattr, importlib.import_module(reserve))


class _Release(Distribution):
    """What `importlib.metadata.version("triton")` finds."""

    def read_text(self, filename: str) -> str | None:
        text = f"Metadata-Version: 2.1\nName: triton\nVersion: {TRITON_VERSION}\n"
        return text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return path


class TritonFinder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in FACADES or _ours(name):
            return ModuleSpec(name, self, origin=__file__, is_package=True)
        files = (Path(folder, *name.split(".")).with_suffix(".py") for folder in sys.path)
        file = next(filter(Path.is_file, files), None) if name in BORROWED else None
        if file:
            loader = _Borrower(name, str(file))
            return importlib.util.spec_from_file_location(name, file, loader=loader)
        return ModuleSpec(name, self, origin=__file__) if name in RESERVES else None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return Facade(spec.name) if spec.name in FACADES else None

    def exec_module(self, module: ModuleType) -> None:
        if ours := _ours(module.__name__) or RESERVES.get(module.__name__):
            sys.modules[module.__name__] = importlib.import_module(ours)
        else:
            public = [name for name in FACADES[module.__name__] if not name.startswith("_")]
            vars(module).update(__all__=public, __file__=__file__)

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        if context.name == "triton":
            yield _Release()


FINDER = TritonFinder()
