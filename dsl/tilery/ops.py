"""The kernel library: `tilery.ops.matmul(a, b)`. Each op is loaded when it is first named."""

from __future__ import annotations

from tilery.runtime.op import Op, load_op
from tilery.specfile.library import library_specs
from tilery_compiler.diagnostics import did_you_mean


def __getattr__(name: str) -> Op:
    specs = library_specs()
    if name not in specs:
        hint = did_you_mean(name, specs) or f"it has {', '.join(specs)}"
        raise AttributeError(f"the library has no op `{name}`: {hint}")
    op: Op = globals().setdefault(name, load_op(specs[name]))
    return op


def __dir__() -> list[str]:
    return list(library_specs())
