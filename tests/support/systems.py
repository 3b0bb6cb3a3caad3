"""Marks for tests of what only some systems have."""

import os
import shutil
import sys
from importlib.util import find_spec

import pytest

#: Set by tools/emulate.py, to `arm` or `windows`.
EMULATED = os.environ.get("EMULATED_SYSTEM")
#: Whether a forked child can start threads, on which QEMU 7.2 aborts.
FORKS = hasattr(os, "fork") and not EMULATED
#: An emulated process would find the host's.
HAS_CC = bool(shutil.which("cc")) and not EMULATED and sys.platform != "win32"


def only_on(*systems):
    return pytest.mark.skipif(sys.platform not in systems, reason=f"needs {' or '.join(systems)}")


posix_only = only_on("linux", "darwin")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
needs_threads_after_fork = pytest.mark.skipif(not FORKS, reason="no threads start after a fork")
#: Wine 8 only pretends to make a symbolic one.
LINKS = [os.link] if EMULATED == "windows" else [os.symlink, os.link]
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
needs_cc = pytest.mark.skipif(not HAS_CC, reason="needs a C compiler")
#: QEMU keeps a process's limits and policies for memory from the kernel.
real_linux_only = pytest.mark.skipif(
    sys.platform != "linux" or EMULATED is not None, reason="needs Linux itself"
)
