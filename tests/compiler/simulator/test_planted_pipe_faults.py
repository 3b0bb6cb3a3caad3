"""Damages our own PTX with producer warps, which ran clean, and sees each fault reported."""

import re

import numpy as np
import pytest

import tilery
from support import pipelined
from support.pipelined import SPECIALIZED
from tilery_compiler.targets.nvidia import SimulatorTarget

#: Each goes round its slots more than twice. A persistent block runs several programs.
_PRODUCT = (384, 64, 224), 128
KERNELS = {
    "product": lambda rng: pipelined.multiply(rng, *_PRODUCT, **SPECIALIZED),
    "attention": lambda rng: pipelined.attend(rng, 512, num_stages=2, **SPECIALIZED),
    "multicast": lambda rng: pipelined.multiply(rng, *_PRODUCT, num_ctas=2, **SPECIALIZED),
    "persistent": lambda rng: pipelined.multiply(
        rng, (640, 64, 64), 128, num_warps=8, enable_persistent=True, **SPECIALIZED
    ),
}
WAIT = r"mbarrier\.try_wait\S* (%p\d+),[^;]*;"
NO_WAIT = r"setp.eq.u32 \1, 0, 0;"
ARRIVE = r"@%p\d+ mbarrier\.arrive\.shared[^;]*;"


@pytest.fixture
def outcome(monkeypatch):
    """Runs a kernel with an edit of its PTX. Gives the code of the fault, "wrong" or "right"."""
    load, edits = SimulatorTarget._executable, []

    class Edited:
        def __init__(self, target, ptx, is_cooperative):
            self.launch = lambda *a: load(target, self._edited(ptx), is_cooperative).launch(*a)

        def _edited(self, ptx):
            edited = edits[-1](ptx)
            if edited == ptx:
                pytest.fail("the edit changes nothing")
            return edited

    monkeypatch.setattr(SimulatorTarget, "_executable", lambda *given: Edited(*given))
    for name in ("product", "causal_attention"):
        monkeypatch.setattr(pipelined, name, tilery.jit(getattr(pipelined, name).fn))

    def run(kernel, edit):
        edits.append(edit)
        try:
            with tilery.target("sim:sm_90"):
                KERNELS[kernel](np.random.default_rng(0))
        except tilery.KernelError as error:
            return error.diagnostic.code
        except AssertionError:
            return "wrong"
        return "right"

    return run


def every(pattern, replacement=""):
    return lambda ptx: re.sub(pattern, replacement, ptx)


def only(number, pattern, replacement=""):
    def edit(ptx):
        found = list(re.finditer(pattern, ptx))[number]
        return ptx[: found.start()] + found.expand(replacement) + ptx[found.end() :]

    return edit


def of_producer(edit):
    def limited(ptx):
        consumers, mark, producer = ptx.partition("setmaxnreg.dec")
        return consumers + mark + edit(producer)

    return limited


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_harmless_edit_is_right(outcome, kernel):
    assert outcome(kernel, every(r"\Z", "\n")) == "right"


#: Moves the arrivals that follow a wait for products to before it.
_EARLY = every(
    r"(?s)(wgmma\.wait_group\S* \d;)((?:(?!bra|wgmma).)*mbarrier\.arrive\.sh[^;]*;)", r"\2\1"
)


@pytest.mark.parametrize(
    ("kernel", "edit", "fault"),
    [
        # Waits that are dropped, or for the wrong phase.
        ("product", only(0, WAIT, NO_WAIT), "missing-wait"),
        ("product", only(1, WAIT, NO_WAIT), "missing-wait"),
        ("product", of_producer(every(WAIT, NO_WAIT)), "mbarrier"),
        ("product", of_producer(every(r"(try_wait[^;]*), \S+;", r"\1, 0;")), "deadlock"),
        ("product", of_producer(every(r"(try_wait[^;]*), \S+;", r"\1, 1;")), "mbarrier"),
        ("product", only(0, r"(try_wait[^;]*), \S+;", r"\1, 0;"), "missing-wait"),
        ("product", only(0, r"bar\.sync\s+0;"), "shared-race"),
        # Arrivals and bytes that are miscounted.
        ("product", every(r"(mbarrier\.init[^;]*), 4;", r"\1, 5;"), "deadlock"),
        ("product", every(r"(mbarrier\.init[^;]*), 4;", r"\1, 3;"), "mbarrier"),
        ("product", every(r"(expect_tx[^;]*), 8192;", r"\1, 4096;"), "mbarrier"),
        ("product", only(0, ARRIVE), "deadlock"),
        # Slots that are freed while products read them.
        ("product", _EARLY, "shared-race"),
        ("product", every(r"(wgmma\.wait_group\S*) 1;", r"\1 2;"), "missing-wait"),
        # Registers, and the consumers' own barrier.
        ("product", every(r"setmaxnreg\.dec[^;]*;"), "deadlock"),
        ("product", every(r"(setmaxnreg\.inc\S*) 232", r"\1 240"), "deadlock"),
        ("product", every(r"setmaxnreg\.inc", "setmaxnreg.dec"), "registers"),
        ("product", every(r"\.maxnreg \d+"), "registers"),
        ("product", every(r"bar\.sync 1, 128;", "bar.sync 0;"), "divergent-barrier"),
        # A softmax beside a product.
        ("attention", every(r"(wgmma\.wait_group\S*) 1;", r"\1 2;"), "missing-wait"),
        (
            "attention",
            only(0, r"(?s)(wait_group\S* 1;.*?)wgmma\.wait_group\S* 0;", r"\1"),
            "missing-wait",
        ),
        ("attention", _EARLY, "shared-race"),
        # Multicast.
        ("multicast", every(r"(multicast[^;]*), 3;", r"\1, 1;"), "deadlock"),
        ("multicast", every(r"(multicast[^;]*), 3;", r"\1, 7;"), "out-of-bounds"),
        ("multicast", every(r"@%p\d+ (cp\S*multicast)", r"\1"), "missing-wait"),
        ("multicast", every(r"(mbarrier\.init[^;]*), 8;", r"\1, 4;"), "mbarrier"),
        ("multicast", every(r"(mapa[^;]*), \S+;", r"\1, 0;"), "mbarrier"),
        ("multicast", every(r"barrier\.cluster\.arrive[^;]*;[^;]*;", "bar.sync 0;"), "shared-race"),
        ("multicast", only(-1, WAIT, NO_WAIT), "shared-race"),
        # The next program's result, over one that is still being stored.
        ("persistent", only(-2, r"bar\.sync 1, 256;"), "shared-race"),
        ("persistent", every(r"cp\.async\.bulk\.wait_group[^;]*;"), "missing-wait"),
    ],
)
def test_a_planted_fault_is_reported(outcome, kernel, edit, fault):
    assert outcome(kernel, edit) == fault
