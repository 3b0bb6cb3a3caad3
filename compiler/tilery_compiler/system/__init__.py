"""All that differs between Linux, macOS and Windows. Nothing else asks which of them this is.

base.py    `System`: what Python may ask, and the functions that native code may call
linux.py, macos.py, windows.py    the answers, with posix.py for those that the first two share
signals.py what a handler in native code must know
*.ll       the functions for native code, in files of the same names
"""

from __future__ import annotations

import sys

from tilery_compiler.system.base import System
from tilery_compiler.system.linux import Linux
from tilery_compiler.system.macos import MacOS
from tilery_compiler.system.windows import Windows

SYSTEMS = _LINUX, _MACOS, _WINDOWS = Linux(), MacOS(), Windows()


def system_of(triple: str) -> System:
    """The one that code for an LLVM triple runs on. Only `HOST` can answer about a machine."""
    return _WINDOWS if "windows" in triple else _MACOS if "apple" in triple else _LINUX


HOST = system_of({"win32": "windows", "darwin": "apple"}.get(sys.platform, sys.platform))
