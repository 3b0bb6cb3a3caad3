"""`tilery.compile`, saved stages, and users' libraries."""

import llvmlite.binding as llvm
import numpy as np
import pytest

import tilery
import tilery.language as tl
from support.specs import COPY, refused
from tilery.language.core import extern_elementwise


@tilery.jit
def add(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)


SIGNATURE = {"x": "*fp32", "y": "*fp32", "n": "i32", "BLOCK": "constexpr"}
SOURCE = tilery.ASTSource(add, SIGNATURE, {"BLOCK": 512})


def check(compiled):
    x, y = np.arange(600, dtype=np.float32), np.zeros(601, np.float32)
    compiled[(2,)](x, y, 600)
    assert y.tolist() == [*range(1, 601), 0]


def test_any_target_compiles_here():
    hints = {(place,): [["tt.divisibility", 16]] for place in range(3)}
    source = tilery.ASTSource(add, SIGNATURE, {(3,): 512}, hints)
    compiled = tilery.compile(source, tilery.GPUTarget("cuda", 80, 32), {"num_warps": 2})
    assert {"ttir", "ttgir", "llir", "ptx", "cubin"} <= compiled.asm.keys()
    assert ".target sm_80" in compiled.asm["ptx"]
    assert "ld.global.v4" in compiled.asm["ptx"]
    assert "ld.global.v4" not in tilery.compile(SOURCE, "cuda:sm_80").asm["ptx"]
    assert (compiled.metadata.name, compiled.metadata.num_warps) == ("add", 2)
    assert "zmm" in tilery.compile(SOURCE, "cpu:x86-64-v4").asm["asm"]


def test_a_tile_kernel(tmp_path):
    (tmp_path / "k.tile").write_text(COPY)
    source = tilery.ASTSource(tilery.load(tmp_path / "k.tile").k, {"x": "*fp16"}, {"BLOCK": 4})
    x, y = np.ones((2, 3), np.float16), np.zeros((2, 3), np.float16)
    tilery.compile(source, "cpu")[(2, 1)](x, y)
    assert (y == 1).all()


@pytest.mark.parametrize(
    ("name", "stage", "file"),
    [
        ("interpreter", "tile", "k.ir"),
        ("cpu", "ttir", "k.ttir"),
        ("cpu", "cpu", "k.cpu.ir"),
        ("cpu", "llvm", "k.ll"),
        ("cpu", "object", "k.o"),
        ("sim:sm_80", "cuda", "k.cuda.ir"),
        ("sim:sm_80", "llir", "k.llir"),
        ("sim:sm_80", "ptx", "k.ptx"),
    ],
)
def test_a_saved_stage_resumes(tmp_path, name, stage, file):
    compiled = tilery.compile(SOURCE, name)
    check(compiled)
    saved = compiled.asm[stage]
    (tmp_path / file).write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    check(tilery.compile(tmp_path / file, name))


def test_saved_stages_that_are_refused(tmp_path, command):
    def compile_as(file, text, name="cpu"):
        (tmp_path / file).write_text(text)
        return tilery.compile(tmp_path / file, name)

    late = tilery.compile(SOURCE, "cpu").asm["cpu"]
    for file, name in (("k.ir", "cpu"), ("k.ir", "interpreter"), ("k.cuda.ir", "sim:sm_80")):
        with refused("wrong-stage", "`cpu.", ".cpu.ir"):
            compile_as(file, late, name)
    assert "wrong-stage" in command(f"compile {tmp_path}/k.ir", 1)
    with refused("wrong-stage", "k.ll", "for a GPU"):
        compile_as("k.ll", tilery.compile(SOURCE, "sim:sm_80").asm["llvm"])
    with refused("bad-stage", "k.ll"):
        compile_as("k.ll", "define nonsense")
    with refused("bad-stage", "k.o"):
        check(compile_as("k.o", "no code"))
    with refused("unknown-stage", ".ptx"):
        compile_as("k.ptx", "")
    x = np.zeros(4, np.float32)
    promised = add.warmup(np.float32, np.float32, 1, 4).asm["tile"]
    for arguments in ((x, x + 1, 2), (x, x, 1)):
        with refused("broken-promise"):
            compile_as("k.ir", promised)[(1,)](*arguments)


def test_mistakes():
    with refused("missing-argument", "`BLOCK`"):
        tilery.compile(tilery.ASTSource(add, SIGNATURE))
    with refused("unknown-argument", "did you mean `BLOCK`"):
        tilery.compile(tilery.ASTSource(add, SIGNATURE, {"BLOK": 4}))
    with refused("bad-option", "did you mean `num_warps`"):
        tilery.compile(SOURCE, options={"num_wraps": 4})
    with refused("unknown-target"):
        tilery.compile(SOURCE, tilery.GPUTarget("hip", "gfx942", 64))


def test_out_of_resources_comes_when_the_code_is_loaded():
    @tilery.jit
    def square(x, SIZE: tl.constexpr, DEPTH: tl.constexpr):
        i, k = tl.arange(0, SIZE), tl.arange(0, DEPTH)
        a = tl.load(x + i[:, None] * DEPTH + k[None, :])
        b = tl.load(x + k[:, None] * SIZE + i[None, :])
        tl.store(x + i[:, None] * SIZE + i[None, :], tl.dot(a, b))

    source = tilery.ASTSource(square, {"x": "*fp32"}, {"SIZE": 16, "DEPTH": 2048})
    compiled = tilery.compile(source, "sim:sm_80", {"num_warps": 32})
    with pytest.raises(tilery.OutOfResources, match="bytes of shared memory") as caught:
        compiled[(1,)](np.zeros(2**15, np.float32))
    assert caught.value.required == compiled.metadata.shared > caught.value.limit


def test_too_many_threads_call_for_fewer_warps():
    message = str(tilery.OutOfResources(1024, 512, "threads"))
    assert "needs 1,024 threads" in message
    assert "fewer warps" in message


def test_every_stage_can_be_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_DUMP_DIR", str(tmp_path))
    compiled = tilery.compile(tilery.ASTSource(add, SIGNATURE, {"BLOCK": 8}), "cpu")
    names = {file.name for file in tmp_path.glob("add-*/*.*")}
    assert names == {"tile.ir", "optimized.ir", "cpu.ir", "llvm.ll", "object.o"}
    assert compiled.metadata.seconds.keys() == {name.partition(".")[0] for name in names}
    (times,) = tmp_path.glob("add-*/optimized/times.txt")
    passes = [line.split()[-1] for line in times.read_text().splitlines()]
    dumps = sorted(times.parent.glob("*.ir"))
    assert "fold" in passes and [dump.stem.partition("-")[2] for dump in dumps] == passes
    assert dumps[-1].read_text() == compiled.asm["optimized"]


LIBRARY = """
define float @scaled(float %x, i32 %n) {
  %m = sitofp i32 %n to float
  %y = call float @times(float %x, float %m)
  ret float %y
}
define internal float @times(float %x, float %m) {
  %y = fmul float %x, %m
  ret float %y
}
"""


@tilery.jit
def scale(x, SYMBOL: tl.constexpr = "scaled"):
    i = tl.arange(0, 32)
    table: tl.constexpr = {(tl.float32, tl.int32): (SYMBOL, tl.float32)}
    scaled = extern_elementwise("", "", [tl.load(x + i), i], table, True)
    tl.store(x + i, scaled + extern_elementwise("", "", [0.5, 4], table, True))


@pytest.mark.parametrize("name", ["interpreter", "cpu", "sim:sm_80"])
def test_a_library_is_linked(tmp_path, name):
    (tmp_path / "one.bc").write_bytes(llvm.parse_assembly(LIBRARY).as_bitcode())
    (tmp_path / "two.ll").write_text(LIBRARY.replace("fmul", "fadd"))
    for file, expected in (("one.bc", 3 * np.arange(32) + 2), ("two.ll", np.arange(32) + 7.5)):
        x = np.full(32, 3, np.float32)
        with tilery.target(name):
            scale[(1,)](x, extern_libs={"mine": tmp_path / file})
        assert x.tolist() == expected.tolist()


def test_libraries_that_are_refused(tmp_path, target):
    undefined = LIBRARY.partition("define internal")[0] + "declare float @times(float, float)"
    for number, (text, symbol, words) in enumerate(
        [
            (LIBRARY, "scaler", "did you mean `scaled`"),
            (LIBRARY, "times", "it is `float (float, float)`"),
            (undefined.replace("times", "absent"), "scaled", "calls `absent`"),
            ('target triple = "riscv64"\n' + LIBRARY, "scaled", "it is for riscv64"),
            ("int main() {}", "scaled", "cannot be used"),
        ]
    ):
        (path := tmp_path / f"{number}.ll").write_text(text)
        with refused("extern", words):
            scale[(1,)](np.zeros(32, np.float32), symbol, extern_libs={"mine": path})
    with refused("unreadable-file"):
        scale[(1,)](np.zeros(32, np.float32), extern_libs={"mine": tmp_path / "absent"})
