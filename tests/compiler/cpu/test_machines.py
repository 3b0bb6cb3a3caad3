import sys

import pytest

from support.lowered import stage
from tilery_compiler.diagnostics import CallError
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable


def test_code_for_another_processor_is_refused_before_it_runs():
    other = "aarch64" if machine_for(None).is_x86 else "x86-64"
    code = stage("object", "store(y, 1.0)", target=f"cpu:{other}")
    # That code is for Linux, which is what other systems notice first.
    reason = f"a processor with {other}" if sys.platform == "linux" else "Linux"
    with pytest.raises(CallError, match=f"for {reason}"):
        CpuExecutable(code)
