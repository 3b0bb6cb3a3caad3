"""The sampler, and the listing that ties its addresses to source."""

import ctypes
import signal

import llvmlite.binding as llvm
import numpy as np
import pytest

import tilery
from tilery_compiler.backend.target import target_named
from tilery_compiler.ir.types import F32
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.machine import MODELS, machine_for
from tilery_compiler.targets.cpu.profiling import sampler
from tilery_compiler.targets.cpu.profiling.listing import Listing

KERNEL = """kernel k(x: f32[N], out y: f32[N]) {
    axis i < N
    v = x[i]
    root = sqrt(v)
    y[i] = root / (1 + root)
}"""


def compiled(op, *arrays, target="cpu"):
    plan = op.dispatcher.prepare(arrays, {}, target).plan
    return plan.launches[-1].variant().compilation


def instructions_in(code):
    sections = llvm.ObjectFileRef.from_data(code).sections()
    return b"".join(section.data() for section in sections if section.is_text())


@pytest.mark.parametrize(("name", "count"), [("softmax", 1), ("matmul", 2), ("transpose", 1)])
def test_the_code_that_is_sampled_is_the_code_that_calls_run(name, count):
    compilation = compiled(getattr(tilery.ops, name), *[np.ones((100, 100), np.float32)] * count)
    listing = Listing(compilation.artifact("cpu"), machine_for(None), ())
    assert instructions_in(listing.machine_code()) == instructions_in(compilation.loadable) != b""


@pytest.mark.parametrize("model", MODELS)
def test_instructions_have_the_lines_of_their_ops(model):
    compilation = compiled(tilery.loads(KERNEL).k, np.ones(100, np.float32), target=f"cpu:{model}")
    listing = Listing(compilation.artifact("cpu"), machine_for(model), ())
    assert {line.span.line for line in listing.lines if "sqrt" in line.text} == {4}


def test_a_sample_counts_for_the_instruction_before_its_address():
    compilation = compiled(tilery.loads(KERNEL).k, np.ones(100, np.float32))
    probe = (profiler := target_named("cpu").profiler()).probe(
        compilation.artifact, compilation.options
    )
    code = [line for line in probe.reading().code if line.text.startswith(" ")]
    addresses = probe.addresses()
    root = next(place for place, line in enumerate(code) if "sqrt" in line.text)
    profiler._samples += [addresses[root + 1]] * 3 + [addresses[0] - 1, addresses[-1]]
    assert [(line.text, line.weight) for line in probe.reading().code if line.weight] == [
        (code[root].text, 3)
    ]


@pytest.mark.skipif(bool(sampler.obstacle()), reason="this system has no sampler")
def test_the_sampler_sees_the_running_code_and_puts_the_old_handler_back():
    text = """define void @spin(i64 %trips) {
    entry:
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%next, %loop]
      call void asm sideeffect "nop", ""()
      %next = add i64 %i, 1
      %more = icmp ult i64 %next, %trips
      br i1 %more, label %loop, label %end
    end:
      ret void
    }"""
    library = jit.Library(jit.machine_code(text, jit.host()), ["spin"])
    start, addresses, heard = library["spin"], [], []
    former = signal.signal(signal.SIGPROF, lambda *_: heard.append(1))
    try:
        with sampler.sampling(addresses):
            ctypes.CFUNCTYPE(None, ctypes.c_int64)(start)(5 * 10**8)
        assert any(start <= address < start + 64 for address in addresses)
        assert signal.getitimer(signal.ITIMER_PROF) == (0, 0)
        assert not heard
        signal.raise_signal(signal.SIGPROF)
        assert heard
    finally:
        signal.signal(signal.SIGPROF, former)


@pytest.mark.parametrize(("read", "written"), [(0, 0), (10**6, 0), (0, 10**6), (999, 333)])
def test_peaks_are_measured_for_any_traffic(read, written):
    peaks = target_named("cpu").profiler().peaks(F32, read, written)
    assert all(0 < peak < float("inf") for peak in peaks)
