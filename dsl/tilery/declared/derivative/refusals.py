"""What has no rule is refused by its line. It is never taken as 0."""

from __future__ import annotations

from tilery_compiler.diagnostics import CallError, Span

_WAY_OUT = "write the gradient as a kernel, and name its spec under `backward`"


def no_rule(what: str, span: Span | None, hint: str | None = None) -> CallError:
    hint = f"{hint}; or {_WAY_OUT}" if hint else _WAY_OUT
    return CallError("no-gradient", f"{what} has no derived gradient", span, help=hint)
