"""Our machine instructions beside Triton's, for the same source and tiles."""

import re
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

from benchmarks import ptx

import tilery


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("case", ptx.CASES, ids=lambda case: case.name)
def test_at_most_a_quarter_more_than_triton(case, capability, monkeypatch, tmp_path):
    """A declared kernel's main loop has no more."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    ours = {name: ptx.assemble(text) for name, text, _ in ptx.contenders(case, capability)}
    theirs = ours.pop("triton")
    for name, code in ours.items():
        most = (1 if name == "declared" else 1.25) * len(theirs.loop or theirs.instructions)
        assert len(code.loop or code.instructions) <= most
        assert ptx.products(code.loop) == ptx.products(theirs.loop)
        assert all(kind.endswith(("128", "D")) for kind in code.accesses.split())
        assert "0 bytes spill stores" in code.log.replace(", ", "\n").splitlines()
        assert "C75" not in code.log


@pytest.mark.parametrize("make", [ptx.library_ptx, ptx.declared_ptx])
def test_a_softmax_stays_beside_the_product_that_is_put_off(make):
    """LLVM and the assembler would each move it below the wait for that product."""
    (attention,) = (case for case in ptx.CASES if case.name == "attention")
    case = replace(attention, options={"num_warps": 8, "enable_warp_specialization": True})
    code = ptx.assemble(make(case, 90))
    beside = re.search(r"(?s)DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code.text)[1]
    assert beside.count("MUFU.EX2") >= 128 * 64 // 256
    assert code.count(r"(\d+) bytes spill stores") == 0 and "C75" not in code.log


def test_a_persistent_block_keeps_no_registers_for_its_next_program():
    """These tiles leave none to spare."""
    options = {"num_ctas": 2, "enable_warp_specialization": True, "enable_persistent": True}
    settings = {"CAUSAL": True, "BM": 256, "BN": 128, "num_warps": 8, "num_stages": 2}
    case = ptx.Case("attention", "", settings, options, ((1, 32, 4096, 128),) * 3)
    code = ptx.assemble(ptx.library_ptx(case, 90))
    assert "USETMAXREG" in code.text and " 0 bytes spill stores" in code.log


def test_five_products_in_a_loop_leave_registers_for_a_long_head():
    arrays = (np.zeros((2, 256, 128), np.float16),) * 5
    call = tilery.ops.attention_backward.dispatcher.prepare(arrays, {"ATOMIC": True}, "cuda:sm_90")
    code = ptx.assemble(call.plan.launches[1].variant().compilation.text("ptx"))
    assert code.count(r"(\d+) bytes spill stores") == 0
