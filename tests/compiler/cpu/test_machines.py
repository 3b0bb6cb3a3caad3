import platform

import pytest

from support.lowered import stage
from tilery_compiler.diagnostics import CallError
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable


def test_code_for_another_processor_is_refused_before_it_runs():
    other = "aarch64" if platform.machine() == "x86_64" else "x86-64"
    code = stage("object", "store(y, 1.0)", target=f"cpu:{other}")
    with pytest.raises(CallError, match=f"for a processor with {other}"):
        CpuExecutable(code)
