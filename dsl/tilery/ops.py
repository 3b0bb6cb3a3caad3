"""The kernel library: `tilery.ops.matmul(a, b)`. Each op is loaded when it is first named."""

# Every name here without an underscore would pass for an op.
from tilery.runtime import op as _op
from tilery.specfile.library import library_specs as _library_specs
from tilery_compiler.diagnostics import suggestion as _suggestion

__all__ = list(_library_specs())


def __getattr__(name: str) -> _op.Op:
    if name not in __all__:
        hint = _suggestion(name, __all__, "it has")
        raise AttributeError(f"the library has no op `{name}`: {hint}")
    op: _op.Op = globals().setdefault(name, _op.load_op(_library_specs()[name]))
    return op


def __dir__() -> list[str]:
    return __all__
