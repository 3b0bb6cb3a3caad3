"""What the simulator reports, on PTX written for it and by the source line of our own."""

import re

import numpy as np
import pytest

import tilery
from support.ptx_text import module, run
from support.specs import refused
from tilery_compiler.backend import BoundedPointer
from tilery_compiler.targets.nvidia.simulator.executable import SimulatedExecutable
from tilery_compiler.targets.nvidia.simulator.kernel import DecodedKernel
from tilery_compiler.targets.nvidia.simulator.parser import parse
from tilery_compiler.targets.nvidia.simulator.profile import Cost, profiling

#: `%r0` is the thread's own word of shared memory, `%r1` its neighbour's, `%r2` another warp's.
WORDS = "shl.b32 %r0, %t, 2; xor.b32 %r1, %r0, 4; xor.b32 %r2, %r0, 128; st.shared.u32 [%r0], %t;"
FIRST = "setp.lt.u32 %p0, %t, {};".format
MBARRIER = f"{FIRST(1)} @%p0 mbarrier.init.shared.b64 [smem+512], 32; bar.sync 0;"
WAIT = "again: mbarrier.try_wait.parity.shared.b64 %p1, [smem+512], 0; @!%p1 bra again;"


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (f"{WORDS} ld.shared.u32 %r3, [%r2];", "shared-race", "which thread 32 may still be"),
        (f"{WORDS} ld.shared.u32 %r3, [%r1];", "shared-race", "reads byte 4 of shared memory"),
        (f"{WORDS} bar.warp.sync -1; ld.shared.u32 %r3, [%r2];", "shared-race", "thread 32"),
        (f"{WORDS} st.shared.u32 [%r2], %t;", "shared-race", "overwrites"),
        ("st.shared.u32 [smem], %t;", "shared-race", "overwrites"),
        (
            f"{WORDS} bar.sync 0; ld.shared.u32 %r3, [%r2]; st.shared.u32 [%r0], 0;",
            *("shared-race", "may still be reading"),
        ),
        (f"{WORDS} red.shared.add.u32 [%r2], 1;", "shared-race", "thread 32"),
        (f"{WORDS} bar.sync 0; ld.shared.u32 %r3, [%r0+4];", "unwritten-shared", "thread 63"),
        ("st.shared.u8 [smem], 1; ld.shared.u16 %h0, [smem];", "unwritten-shared", "byte 1 "),
        ("st.shared.u32 [smem+8192], 1;", "out-of-bounds", "which has 8192"),
        ("st.shared.v2.u32 [smem+4], {1, 1};", "misaligned", "not a multiple of 8"),
        ("ld.global.u32 %r0, [%a0+2];", "misaligned", "not a multiple of 4"),
        ("st.global.u32 [%a0+16], 1;", "out-of-bounds", "byte 16 of array 0"),
        ("ld.global.u32 %r0, [%a0+-4];", "out-of-bounds", "byte -4 of array 0"),
        ("atom.global.cas.b16 %h0, [%a0+16], 0, 0;", "out-of-bounds", "array 0"),
        ("ld.global.u32 %r0, [0];", "out-of-bounds", "the address 0x0"),
        (f"{FIRST(32)} @%p0 bra past; bar.sync 0; past:", "divergent-barrier", "thread 32"),
        (f"{FIRST(32)} @%p0 bar.sync 0;", "divergent-barrier", "thread 0"),
        (f"{FIRST(5)} @%p0 bra b; bar.sync 0; ret; b: bar.sync 0;", "divergent-barrier", "block"),
        (f"{FIRST(5)} @%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", "divergent-warp", "lanes"),
        ("b: ld.volatile.u32 %r0, [%a0]; setp.eq.u32 %p0, %r0, 0; @%p0 bra b;", "deadlock", "ever"),
        (f"{MBARRIER} mbarrier.arrive.shared.b64 _, [smem+512];", "mbarrier", "all its arrivals"),
        (f"{MBARRIER} {WAIT}", "deadlock", "at an mbarrier"),
        (f"{MBARRIER} st.shared.u64 [smem+512], 1; bar.sync 0; {WAIT}", "mbarrier", "not set up"),
        (
            "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%a1, {%t}], [smem];",
            *("tensor-map", "no tensor map"),
        ),
        (f"{FIRST(9)} @!%p0 trap;", "trap", "thread 9"),
    ],
)
def test_faults(body, code, words):
    room = np.zeros(192, np.uint8)
    with refused(code, words, "<ptx>:8"):
        run(body, np.zeros(4, np.int32), room[-room.ctypes.data % 64 :][:128])


@pytest.mark.parametrize(
    ("ordering", "source", "flip"),
    [
        ("", "%r0", 0),
        ("bar.warp.sync -1;", "%r1", 1),
        ("bar.sync 0;", "%r2", 32),
        (f"mbarrier.arrive.shared.b64 _, [smem+512]; {WAIT}", "%r2", 32),
    ],
)
def test_ordered_accesses_raise_no_alarm(ordering, source, flip):
    out = np.zeros(64, np.uint32)
    start = MBARRIER.replace(", 32;", ", 64;")
    body = f"""{start} {WORDS} {ordering} ld.shared.u32 %r3, [{source}];
        mad.wide.u32 %d0, %t, 4, %a0; st.u32 [%d0], %r3;"""
    run(body, out, blocks=3)
    np.testing.assert_array_equal(out, np.arange(64) ^ flip)


def test_programs_may_wait_for_earlier_ones():
    turn = np.zeros(1, np.uint32)
    body = f"""{FIRST(1)} @!%p0 ret; mov.u32 %r0, %ctaid.x;
        b: ld.acquire.gpu.u32 %r1, [%a0]; setp.ne.u32 %p0, %r0, %r1; @%p0 bra b;
        red.release.gpu.add.u32 [%a0], 1;"""
    run(body, turn, blocks=70)
    assert turn == 70


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("suld.b.1d.b32.trap %r0, [%d0];", "does not know the instruction `suld"),
        ("add.rn.fast.f32 %r0, %r0, %r0;", "does not know the instruction"),
        ("add.u32 %r0, %r1;", "takes 3 operands, not 2"),
        ("add.u32 %r0, %r1, %d0;", "`%d0` is not of the size"),
        ("add.u32 %r9, %r1, 1;", "`%r9` is not a register"),
        ("mov.u32 %r0, %clock;", "`%clock` is not declared"),
        ("bra nowhere;", "no label `nowhere`"),
        ("ld.u32 %r0, %d0;", "where an address should"),
        ("cvt.f16.f32 %h0, %r0;", "this rounding"),
        ("elect.sync _|%p0, -1;", "needs sm_90, and the target is sm_80"),
        ("wgmma.fence.sync.aligned;", "needs sm_90a"),
    ],
)
def test_an_unknown_instruction_is_an_error_even_if_it_never_runs(body, words):
    with refused("ptx-instruction", words, "<ptx>:8"):
        DecodedKernel(parse(module(f"ret; {body}", "sm_80")))


@pytest.mark.parametrize(
    "text",
    [
        *("", "hello", module("")[:-3], module(".callprototype ();")),
        module("ld.u32 %r0, [%d0 * 2];"),
        module(".shared .align 0 .b8 s[4];"),
        module(".shared .b8 s[99999999999999];"),
        pytest.param(module(f".loc 1 {'9' * 5000} 1\n"), id="a long number"),
    ],
)
def test_what_is_not_ptx(text):
    with refused("ptx-syntax"):
        parse(text)


@pytest.mark.parametrize(
    ("access", "stride", "space", "expected"),
    [
        ("ld.global.u32 %r3, [%d0];", 4, "global", Cost(4, 4)),
        ("ld.global.u32 %r3, [%d0+4];", 4, "global", Cost(4, 5)),
        ("ld.global.u32 %r3, [%d0];", 64, "global", Cost(4, 32)),
        ("ld.global.u32 %r3, [%d0];", 0, "global", Cost(1, 1)),
        ("st.shared.u32 [%r0], 0;", 4, "shared", Cost(1, 1)),
        ("st.shared.u32 [%r0], 0;", 0, "shared", Cost(1, 1)),
        ("st.shared.u32 [%r0], 0;", 8, "shared", Cost(1, 2)),
        ("st.shared.u32 [%r0], 0;", 128, "shared", Cost(1, 32)),
        ("st.shared.u32 [%r0], 0;", 132, "shared", Cost(1, 1)),
        ("st.shared.v2.u64 [%r0], {0, 0};", 16, "shared", Cost(4, 4)),
        ("st.shared.v2.u64 [%r0], {0, 0};", 128, "shared", Cost(4, 32)),
    ],
)
def test_sectors_and_bank_conflicts(access, stride, space, expected):
    room = np.zeros(4096, np.uint8)
    places = f"mul.lo.u32 %r0, %t, {stride}; mad.wide.u32 %d0, %t, {stride}, %a0;"
    with profiling() as profile:
        run(places + access, room[-room.ctypes.data % 32 :], threads=32)
    assert profile.total(space) == expected
    assert any("<ptx>:8" in row[2] for row in profile.rows()) == (expected.taken > expected.needed)


SOURCE = """\
kernel centre(x: *f32, y: *f32) {
    i = arange(512)
    v = load(x + i)
    v -= max(v)
    store(y + i, v / sum(v))
}

kernel reverse(x: *f32) {
    i = arange(512)
    store(x + i, load(x + 511 - i))
}
"""


@pytest.fixture
def kernels(tmp_path):
    (tmp_path / "rows.tile").write_text(SOURCE)
    return tilery.load(tmp_path / "rows.tile")


def relaunch(ptx, *arrays):
    arguments = [
        BoundedPointer(a.ctypes.data, a.ctypes.data, a.ctypes.data + a.nbytes) for a in arrays
    ]
    SimulatedExecutable(ptx).launch((1, 1, 1), arguments)


def test_a_stray_access_names_its_line(kernels):
    x, y = np.ones(512, np.float32), np.zeros(511, np.float32)
    words = "of argument 2", "rows.tile:5", "store(y + i, v / sum(v))"
    with tilery.target("sim:sm_80"), refused("out-of-bounds", *words):
        kernels.centre[(1,)](x, y)


@pytest.mark.parametrize("target", ["sim:sm_80", "sim:sm_90"])
def test_each_of_our_barriers_is_missed_at_a_line_of_source(kernels, target):
    x, y = np.arange(512, dtype=np.float32), np.zeros(512, np.float32)
    with tilery.target(target):
        ptx = kernels.centre[(1,)](x, y).asm["ptx"]
    barriers = list(re.finditer(r"\bbar(rier)?\.sync[^;]*;", ptx))
    assert len(barriers) >= 2
    for found in barriers:
        with refused("shared-race", "rows.tile:", "(v)"):
            relaunch(ptx[: found.start()] + ptx[found.end() :], x, y)


@pytest.mark.parametrize(
    ("blocks", "pattern", "replacement"),
    [(1, r"\bbar(rier)?\.sync[^;]*;", ""), (2, r"barrier\.cluster\.\w+\.aligned", "bar.sync 0")],
)
def test_a_program_that_overtakes_itself_in_global_memory(kernels, blocks, pattern, replacement):
    x = np.arange(512, dtype=np.float32)
    with tilery.target("sim:sm_90"):
        ptx = kernels.reverse[(1,)](x, num_ctas=blocks).asm["ptx"]
    np.testing.assert_array_equal(x, np.arange(512)[::-1])
    with refused("global-race", "writes where another", "rows.tile:10", "after `ld.global"):
        relaunch(re.sub(pattern, replacement, ptx), x)
