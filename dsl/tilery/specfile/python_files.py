"""A spec's `.py` source: runs it, and gives its kernels the signatures that the spec implies."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Mapping
from types import ModuleType

from tilery.frontend.definitions import definition_of
from tilery.frontend.python_kernel import (
    Leaf,
    PythonKernel,
    declared_parameters,
    literal,
    require_launchable,
)
from tilery.frontend.python_source import PythonFunction
from tilery.frontend.signature import Parameter
from tilery.language.constants import plain
from tilery.specfile.model import Formulas
from tilery_compiler.cache import digest
from tilery_compiler.diagnostics import Source, Span, SpecError, TileryError, suggestion
from tilery_compiler.forks import new_lock

#: Two sources may have one name, by which `inspect` asks for their text.
_running = new_lock()


class PythonFile:
    """Runs the text that it is given, which bindings hold in place of a file."""

    def __init__(self, source: Source) -> None:
        self.source, name = source, f"_tilery_source_{digest(source.name, source.text)}"
        self._module = sys.modules[name] = ModuleType(name)
        self._module.__file__ = source.name
        with _running:
            lines = [f"{line}\n" for line in source.text.split("\n")]
            linecache.cache[source.name] = len(source.text), None, lines, source.name
            try:
                code = compile(source.text, source.name, "exec", dont_inherit=True)
                exec(code, vars(self._module))
            except TileryError:
                raise
            except (Exception, SystemExit) as error:
                raise self._failure(error) from error
            finally:
                linecache.cache.pop(source.name, None)

    def _failure(self, error: BaseException) -> SpecError:
        name, frames = self.source.name, traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == name]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        message = f"importing `{name}` failed: {type(error).__name__}: {error}"
        return SpecError("spec-source", message, Span(self.source, line, 1))

    def kernel(
        self, name: str, span: Span, bind: Formulas, op: Mapping[str, Parameter]
    ) -> PythonKernel:
        """A parameter is a pointer if it receives one of the arrays among `op`."""
        function = self._function(name, span)
        require_launchable(function)
        parameters, forms = [], dict[str, object]()
        for param in declared_parameters(function):
            name, span = param.name, function.parameter_span(param.name)
            source = bind[name].text if name in bind else name
            is_open = param.has_default and name not in bind and name not in op
            value = plain(param.default) if is_open else None
            default = literal(param.default, span) if param.has_default else None
            if param.is_constexpr and not callable(value):
                parameters.append(Parameter(name, span, "const", default=default))
            elif source == "none" or (source in op and op[source].is_array):
                is_optional = source == "none" or op[source].optional
                parameters.append(Parameter(name, span, "pointer", optional=is_optional))
            elif is_open and not isinstance(value, int | float):
                forms[name] = value
            else:
                parameters.append(Parameter(name, span, "scalar", param.element, default=default))
            forms.setdefault(name, Leaf(name))
        return PythonKernel(function, parameters, forms)

    def _function(self, name: str, span: Span) -> PythonFunction:
        names = vars(self._module)
        if function := _jitted(names.get(name)):
            return function
        known = [other for other, value in names.items() if _jitted(value)]
        hint = suggestion(name, known, "it has")
        if name in names:
            hint = "decorate it with `tilery.jit`; for `triton.jit`, install `tilery.compat` first"
        message = f"`{self.source.name}` has no kernel `{name}`"
        raise SpecError("unknown-kernel", message, span, help=hint)


def _jitted(value: object) -> PythonFunction | None:
    """Looks within `autotune` and `heuristics`, whose place the spec's `launch` takes."""
    while value is not None:
        if isinstance(function := definition_of(value), PythonFunction):
            return function
        value = getattr(value, "__dict__", {}).get("fn")
    return None
