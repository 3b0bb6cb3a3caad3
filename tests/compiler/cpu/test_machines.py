import re
import sys

import pytest

from support.lowered import stage
from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import jit
from tilery_compiler.system import HOST
from tilery_compiler.targets.cpu.codegen.dot import register_block
from tilery_compiler.targets.cpu.machine import MODELS, machine_for
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable


def test_code_for_another_processor_is_refused_before_it_runs():
    other = "aarch64" if machine_for(None).is_x86 else "x86-64"
    code = stage("object", "store(y, 1.0)", target=f"cpu:{other}")
    # That code is for Linux, which is what other systems notice first.
    reason = f"a processor with {other}" if sys.platform == "linux" else "Linux"
    with pytest.raises(CallError, match=f"for {reason}"):
        CpuExecutable(code)


def test_arm_s_extensions_come_from_the_system_and_not_from_the_chip_s_name(monkeypatch):
    monkeypatch.setattr(jit.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(jit.llvm, "get_host_cpu_name", lambda: "neoverse-v2")
    for offered in (set(), {"lse"}):
        monkeypatch.setattr(HOST, "least_arm", "generic")
        monkeypatch.setattr(HOST, "arm_features", offered.copy)
        text = stage("llvm", "atomic_add(ids, 1)", target="cpu:aarch64")
        assert ("ldadd" in jit.assembly(text, jit.host.__wrapped__())) == bool(offered)


@pytest.mark.parametrize(("rows", "sums"), [(48, 24), (1, 16)])
def test_a_product_on_arm_fills_the_registers_and_spills_none(rows, sums):
    body = f"""
        r = arange({rows})[:, None] * n
        k = arange(64)
        c = arange(128)
        store(y + r + c, dot(load(x + r + k), load(x + k[:, None] * pitch + c)))"""
    blocks = re.split(r"^\.?LBB\w+:", stage("asm", body, target="cpu:aarch64"), flags=re.M)
    loop = max(blocks, key=lambda block: block.count("fmla")).partition("\tb.")[0]
    assert len(set(re.findall(r"fmla\S*\s+(v\d+)", loop))) == sums
    assert "[sp" not in loop


def test_a_minimum_on_arm_first_quiets_its_operands():
    code = stage("asm", "store(y, minimum(load(x), load(y)))", target="cpu:aarch64")
    assert len(re.findall(r"fminnm\s+s\d+, (s\d+), \1\n", code)) == 2


@pytest.mark.parametrize("model", MODELS)
def test_the_blocks_of_a_low_product_end_with_the_columns_that_may_be_read(model):
    machine = machine_for(model)
    for rows in range(1, machine.dot_block[0]):
        assert machine.tuning.least_sums % register_block(machine, rows, 1024)[1] == 0
