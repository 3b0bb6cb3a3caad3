"""Each pattern of grids is proved when it is right, and refuted when it is wrong."""

import re
from collections import Counter

import pytest

from support.fuzzing.indexing import compare
from support.proofs import claims_of, failures, tile_claims
from support.specs import HEAD
from tilery.specfile.library import library_specs

VECTORS = "x: f32[N], out y: f32[N], const B"
MATRICES = "x: f32[M, N], out y: f32[M, N], const B"
BLOCK = "i = program_id(0) * B + arange(B)\n"
COPY = BLOCK + "y[i] = x[i]"
ROW = "y[program_id(0), arange(B)] = x[program_id(0), arange(B)]"
SPLIT = """
    row, cols = program_id(0) // cdiv(N, B), program_id(0) % cdiv(N, B) * B + arange(B)
    y[row, cols] = x[row, cols] + program_id(0)
"""
FLAT = BLOCK + "i = i[:, None]\ny[i // N, i % N] = x[i // N, i % N] + i"
STRIDE = """
    for first in range(program_id(0) * B, N, num_programs(0) * B) {
        y[first + arange(B)] = x[first + arange(B)] + program_id(0)
    }
"""
WHILE = """
    first = program_id(0) * B
    while first < N {
        y[first + arange(B)] = x[first + arange(B)] + program_id(0)
        first += num_programs(0) * B
    }
"""
GROUPED = """
    tall, wide = cdiv(M, B), cdiv(N, B)
    first = program_id(0) // (8 * wide) * 8
    height, within = minimum(tall - first, 8), program_id(0) % (8 * wide)
    rows, cols = (first + within % height) * B + arange(B), within // height * B + arange(B)
    y[rows, cols] = x[rows, cols] + program_id(0)
"""
WRONG_SPLIT = SPLIT.replace("// cdiv(N, B)", "// M")
FULL_GROUPS = GROUPED.replace("minimum(tall - first, 8)", "8")
OVERLAPPING = COPY.replace("* B", "* (B - 1)") + " + program_id(0)"
TOTAL = "x: f32[N], out y: f32[] = 0, const B"
SHARED = "x: f32[N], inout y: f32[], const B"
IN_PLACE = "inout y: f32[N], const B"
BLOCKS, ROWS_OF_TILES, TILES = "cdiv(N, B)", "M * cdiv(N, B)", "cdiv(M, B) * cdiv(N, B)"
#: Fixed and odd, fixed and large, and following the size.
SIZES = ["3", "1024", "min(next_power_of_2(N), 256)"]


def launch(grid, block):
    return f"launch:\n  grid: {grid}\n  constants:\n    B: {block}\n"


@pytest.mark.parametrize("block", SIZES)
@pytest.mark.parametrize(
    ("parameters", "body", "grid"),
    [
        (VECTORS, COPY, BLOCKS),
        (VECTORS, COPY, "N // B + 1"),
        (VECTORS, BLOCK + "y[N - 1 - i] = x[i]", BLOCKS),
        (VECTORS, COPY.replace("arange(B)", "arange(2 * B)"), BLOCKS),
        (VECTORS, STRIDE, "min(cdiv(N, B), 132)"),
        (VECTORS, WHILE, "min(cdiv(N, B), 132)"),
        (MATRICES, SPLIT, "M * cdiv(N, B)"),
        (MATRICES, FLAT, "cdiv(M * N, B)"),
        (MATRICES, GROUPED, TILES),
        (TOTAL, BLOCK + "atomic_add(y[], sum(x[i]))", BLOCKS),
        (TOTAL, BLOCK + "if program_id(0) == 0 { y[] = sum(x[i]) }", BLOCKS),
        (IN_PLACE, BLOCK + "y[i] = 2 * y[i]", BLOCKS),
    ],
    ids=lambda text: re.sub(r"\W+", "-", text)[-24:],
)
def test_what_is_right_is_proved(tmp_path, parameters, body, grid, block):
    claims = tile_claims(tmp_path, parameters, body, launch(grid, block))
    assert claims and failures(claims) == {}


@pytest.mark.parametrize("b", [3, 1024])
@pytest.mark.parametrize(
    ("parameters", "body", "grid", "kind", "sizes"),
    [
        (VECTORS, COPY, "N // B", "written", "N = 1"),
        (VECTORS, COPY, "max(N // B, 1)", "written", "N = {b + 1}"),
        (VECTORS, COPY, "min(cdiv(N, B), 65535)", "written", "N = {65535 * b + 1}"),
        (VECTORS, OVERLAPPING, "cdiv(N, B - 1)", "race", "N = {b}"),
        (MATRICES, ROW, "M", "written", "M = 1, N = {b + 1}"),
        (MATRICES, WRONG_SPLIT, ROWS_OF_TILES, "written", "M = 2, N = 1"),
        (VECTORS, STRIDE.replace("num_programs(0) * B", "B"), "4", "race", "N = {b + 1}"),
        (VECTORS, STRIDE.replace("num_programs(0)", "8"), "4", "written", "N = {4 * b + 1}"),
        (MATRICES, FULL_GROUPS, TILES, "written", "M = 1, N = {b + 1}"),
        (SHARED, BLOCK + "y[] += sum(x[i])", BLOCKS, "race", "N = {b + 1}"),
        (TOTAL, BLOCK + "y[] = sum(x[i])", BLOCKS, "race", "N = {b + 1}"),
        (IN_PLACE, BLOCK + "y[i] = y[i + 1]", BLOCKS, "race", "N = {b + 1}"),
    ],
    ids=lambda text: re.sub(r"\W+", "-", text)[-24:],
)  # fmt: skip
def test_what_is_wrong_is_refuted_at_its_smallest(tmp_path, parameters, body, grid, kind, sizes, b):
    claim = tile_claims(tmp_path, parameters, body, launch(grid, b))[kind]
    assert claim.end == "refuted", str(claim)
    assert claim.verdict.code == {"written": "unwritten-output", "race": "race"}[kind]
    expected = re.sub(r"\{(.*?)\}", lambda found: str(eval(found[1], {"b": b})), sizes)
    assert claim.verdict.message.endswith(f", with {expected}")


def test_a_condition_of_the_spec_counts(tmp_path):
    assert not failures(tile_claims(tmp_path, MATRICES, ROW, launch("M", 64) + "require: N <= 64"))
    assert not failures(tile_claims(tmp_path, MATRICES, ROW, launch("M", "next_power_of_2(N)")))
    capped = tile_claims(tmp_path, MATRICES, ROW, launch("M", "min(next_power_of_2(N), 4096)"))
    assert failures(capped) == {"written": "nothing writes `y[0, 4096]`, with M = 1, N = 4097"}


def test_each_type_and_flag_is_tried(tmp_path):
    parameters = "x: T[N], out y: T[N], const F = false, const B"
    for wrong in ("T == f16", "F"):
        body = BLOCK + f"if {wrong} {{ y[i + 1] = x[i] }} else {{ y[i] = x[i] }}"
        claims = tile_claims(
            tmp_path, parameters, body, launch(BLOCKS, 8) + "types: {T: [f32, f16]}"
        )
        assert failures(claims) == {"written": "nothing writes `y[0]`, with N = 1"}


def test_a_kernel_with_too_many_variants_is_unknown_until_they_are_listed(tmp_path):
    parameters, rest = "out y: f32[const D]", "launch: {grid: 1}\n"
    body = "if D > 8 { y[arange(D)] = 1 } else { y[arange(8)] = 2 }"
    assert "each value of `D`" in failures(tile_claims(tmp_path, parameters, body, rest))["written"]
    assert not failures(tile_claims(tmp_path, parameters, body, rest + "require: D in (4, 16)"))


def test_a_huge_counterexample_is_replayed(tmp_path):
    claims = tile_claims(tmp_path, VECTORS, COPY, launch("min(cdiv(N, B), 2**21)", 1024))
    assert failures(claims) == {"written": f"nothing writes `y[{2**31}]`, with N = {2**31 + 1}"}


@pytest.mark.parametrize(
    "test",
    [
        "B < 2000",
        "B - 2048",
        "min(B, 1024) == B",
        "B // 2048 == 0",
        "arange(B).shape[0] < 2000",
        "B * 0.5 < 1000.0",
        "B not in (2048, 7)",
        "i64(B) < 2000",
        "minimum(B, 1024) == i32(B)",
    ],
)
def test_a_kernel_that_decides_by_its_block_size_is_proved_for_each(tmp_path, test):
    body = BLOCK + f"if {test} {{ y[i] = x[i] }}"
    claims = tile_claims(tmp_path, VECTORS, body, launch(BLOCKS, "where(N > 5000, 2048, 64)"))
    assert list(failures(claims)) == ["written"] and "N = 5001" in failures(claims)["written"]
    claims = tile_claims(tmp_path, VECTORS, body, launch(BLOCKS, "where(N > 5000, 1024, 64)"))
    assert not failures(claims)


def test_a_size_that_is_compiled_in_is_covered(tmp_path):
    parameters, rest = "x: f32[M, const D], out y: f32[M, const D]", "launch: {grid: M}\n"
    rest += "test: {cases: [{M: 2, D: 64}]}"
    body = "y[program_id(0), arange({0})] = x[program_id(0), arange({0})]"
    assert not failures(tile_claims(tmp_path, parameters, body.format("D"), rest))
    assert "D = 65" in failures(tile_claims(tmp_path, parameters, body.format(64), rest))["written"]
    halves = tile_claims(tmp_path, parameters, body.format("(D + 1) // 2 * 2 - 1"), rest)
    assert halves["written"].end != "proved"


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("y[at[i]] = x[i]", ["written", "race"]),
        ("y[i, mask=at[i] > 0] = x[i]", ["written"]),
        ("if sum(x[i]) > 0 { y[i] = x[i] }", ["written"]),
        ("for j in range(at[0]) { y[i] = x[i] }", ["written"]),
        ("if sum(x[i]) > 0 { y[i] = x[i] } else { y[i] = 0 }", []),
        ("y[i] = x[at[i]]", []),
    ],
)
def test_what_depends_on_memory_is_unknown(tmp_path, body, kinds):
    claims = tile_claims(tmp_path, "at: i32[N], " + VECTORS, BLOCK + body, launch(BLOCKS, 16))
    assert set(failures(claims)) == set(kinds)
    assert all("values in memory" in claims[kind].verdict.reason for kind in kinds)


def test_a_loop_that_may_stop_early_is_not_taken_to_finish(tmp_path):
    body = "for j in range(N) {\n y[j] = x[j]\n if j == 5 { break }\n}"
    assert tile_claims(tmp_path, VECTORS, body, launch(1, 1))["written"].end != "proved"


def test_a_lock_is_no_race(tmp_path):
    body = """
        while atomic_cas(lock[], 0, 1) != 0 { }
        y[] += sum(x[program_id(0) * B + arange(B)])
        atomic_xchg(lock[], 0)
    """
    claims = tile_claims(tmp_path, SHARED + ", out lock: i32[] = 0", body, launch(BLOCKS, 16))
    assert "the order that atomics give" in claims["race"].verdict.reason


def test_steps_may_share_an_output(tmp_path):
    kernels = "".join(
        f"kernel {name}({VECTORS}) {{\n {BLOCK} y[2 * i + {n}] = x[i]\n}}\n"
        for n, name in enumerate(["k", "odd"])
    )
    (tmp_path / "k.tile").write_text(kernels)
    step = "  - {{kernel: {}, launch: {{grid: [cdiv(N, B)], constants: {{B: 8}}}}}}\n"
    spec = HEAD + 'params: {x: "f32[N]", y: "out f32[N]"}\nsteps:\n' + step.format("k")
    (path := tmp_path / "k.yaml").write_text(spec + step.format("odd"))
    assert not failures(claims_of(path))
    path.write_text(spec)
    assert failures(claims_of(path)) == {"written": "nothing writes `y[1]`, with N = 2"}


ROWS = """
import tilery
import tilery.language as tl

@tilery.jit
def k(x_ptr, y_ptr, n, stride, B: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, B)
    x_ptrs = x_ptr + row * stride + cols
    for start in range(0, n, B):
        inside = cols < n - start
        tl.store(y_ptr + row * n + start + cols, tl.load(x_ptrs, mask=inside), mask=inside)
        x_ptrs += B
"""
ROWS_SPEC = """version: 1
name: k
source: k.py
params: {x: "f32[M, N]", y: "out f32[M, N]"}
bind: {x_ptr: x, y_ptr: y, n: N, stride: "stride(x, 0)"}
launch: {grid: [M], constants: {B: "min(next_power_of_2(N), 64)"}}
"""


def python_claims(folder, source, spec=ROWS_SPEC):
    (folder / "k.py").write_text(source)
    (folder / "k.yaml").write_text(spec)
    return claims_of(folder / "k.yaml")


def test_raw_pointers_are_proved(tmp_path):
    claims = python_claims(tmp_path, ROWS)
    assert set(claims) == {"written", "race", "inside"} and not failures(claims)


@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        (", mask=inside),", "),", "inside", "element 3 of `x_ptr`.*M = 1, N = 3"),
        ("cols < n", "cols <= n", "inside", "M = 1, N = 3"),
        ("x_ptrs += B", "x_ptrs += 2 * B", "inside", "M = 1, N = 65"),
        ("row * n +", "row +", "race", "M = 2, N = 2"),
        ("range(0, n, B)", "range(0, n - 1, B)", "written", "M = 1, N = 1"),
    ],
)
def test_mistakes_with_raw_pointers_are_refuted(tmp_path, old, new, kind, words):
    claim = python_claims(tmp_path, ROWS.replace(old, new))[kind]
    assert claim.end == "refuted" and re.search(words, claim.verdict.message), failures({0: claim})
    assert kind == "written" or claim.verdict.span.line == 11


def test_an_offset_that_may_overflow_is_unknown_until_the_sizes_are_bounded(tmp_path):
    narrow = ROWS.replace(".to(tl.int64)", "")
    found = failures(python_claims(tmp_path, narrow))
    assert len(found) == 3 and all("? an integer may overflow" in each for each in found.values())
    assert not failures(python_claims(tmp_path, narrow, ROWS_SPEC + "require: M * N <= 2**30"))


def test_the_prover_agrees_with_brute_force(tmp_path):
    ends = Counter(end for seed in range(30) for end in compare(seed, tmp_path))
    assert ends["proved"] > 30 and ends["refuted"] > 12
    assert ends["proved"] + ends["refuted"] > 0.9 * ends.total()


def test_the_library_s_grouped_order_is_proved_for_a_gpu():
    claims = claims_of(library_specs()["matmul"], "sim:sm_90")
    assert len(claims) == 2 and not failures(claims)


def test_a_claim_has_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("tilery.tools.proofs.solver._MOST_EFFORT", 20)
    body = BLOCK + "for n in static_range(16) { y[16 * i + n] = x[i] }"
    found = failures(tile_claims(tmp_path, VECTORS, body, launch(BLOCKS, 8)))
    assert found["race"] == "? the solver could not decide it within its budget"
