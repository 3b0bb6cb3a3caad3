"""Marks for tests of what only some systems have."""

import os
import sys

import pytest

#: Set by tools/emulate.py, to `arm` or `windows`.
EMULATED = os.environ.get("EMULATED_SYSTEM")


def only_on(*systems):
    return pytest.mark.skipif(sys.platform not in systems, reason=f"needs {' or '.join(systems)}")


posix_only = only_on("linux", "darwin")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
#: QEMU 7.2 aborts when the child of a process with threads starts one.
needs_threads_after_fork = pytest.mark.skipif(
    not hasattr(os, "fork") or EMULATED == "arm", reason="a forked child cannot start threads"
)
#: QEMU keeps a process's limits and policies for memory from the kernel.
real_linux_only = pytest.mark.skipif(
    sys.platform != "linux" or EMULATED is not None, reason="needs Linux itself"
)
