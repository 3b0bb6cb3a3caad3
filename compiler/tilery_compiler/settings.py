"""Reads the variables of the environment that turn something on or off."""

from __future__ import annotations

import os

from tilery_compiler.diagnostics import CallError

_ON, _OFF = ("1", "true", "on", "yes", "y"), ("0", "false", "off", "no", "n")


def flag(name: str, default: bool = False) -> bool:
    """Triton takes any other word for off. In a variable of our own, one is a mistake."""
    text = os.environ.get(name)
    if text is not None and name.startswith("TRITON_"):
        return text.lower() in _ON
    if text and text.lower() not in (*_ON, *_OFF):
        message = f"{name} must be on or off, but it is {text!r}"
        raise CallError("bad-setting", message, help="set it to 1 or 0")
    return text.lower() in _ON if text else default
