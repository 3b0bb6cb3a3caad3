"""Input that is far past each limit. Without the limit, most would take hours or all memory."""

import re
from pathlib import Path

import pytest

from support.specs import HEAD, refused, write_spec
from tilery.frontend import parsing
from tilery.frontend.lowering import budget
from tilery.frontend.tile_file import load_tile_file, load_tile_text
from tilery.language import limits
from tilery_compiler.backend import MAX_GRID
from tilery_compiler.diagnostics import Source
from tilery_compiler.ir import parser

KERNEL = "kernel k(x: f32[N], out y: f32[N] = 0, const B = 8) {{\nv = x[0]\n{}\ny[B] = v\n}}\n"
LAUNCH = "launch:\n  grid: 1\n"


def chain(line, count):
    """`{0}` counts from 0, and `{1}` from 1."""
    return "".join(line.format(number, number + 1) + "\n" for number in range(count))


def constants(line, count):
    return f"{LAUNCH}  constants:\n    B: C{count}\n    C0: 8\n" + chain(f"    {line}", count)


#: The limit, the kernel's body, and the rest of its spec.
CASES = {
    "bytes": ("FILE_BYTES", "#" * 5_000_000, LAUNCH),
    "brackets": ("SYNTAX_DEPTH", "v = " + "(" * 100_000, LAUNCH),
    "tokens": ("FILE_TOKENS", "v = v" + " + v" * 1_000_000, LAUNCH),
    "line ends": ("FILE_TOKENS", "\n" * 4_000_000, LAUNCH),
    "unrolling": ("LOWERING_STEPS", "for i in static_range(10**30) { }", LAUNCH),
    "signs": ("SYNTAX_DEPTH", "v = " + "-" * 2000 + "v", LAUNCH),
    "branches": ("REGION_DEPTH", chain("if N == {} {{ v += 1 }} else", 120)[:-6], LAUNCH),
    "lanes": ("TILE_ELEMENTS", "v += sum(arange(2**30))", LAUNCH),
    "rank": ("TILE_RANK", "v += sum(zeros((1,) * 1000, f32))", LAUNCH),
    "power": ("INTEGER_BITS", "v += 9**9**9", LAUNCH),
    "tuple": ("SEQUENCE_LENGTH", "t = (((1,) * 60000,) * 60000,) * 60000", LAUNCH),
    "strings": ("SEQUENCE_LENGTH", "print(('a' * 60000,) * 60000)", LAUNCH),
    "spec's power": ("INTEGER_BITS", "", "launch: {grid: 9**9**9}"),
    "spec's tuple": ("SEQUENCE_LENGTH", "", constants("C{1}: (C{0}, C{0})", 50)),
    "spec's depth": ("SPEC_DEPTH", "", "require: " + "[" * 1000),
    "spec's size": ("SPEC_SIZE", "", "require: [" + "123456789012345678901234567890," * 10_000),
    "spec's characters": ("SPEC_CHARACTERS", "", "doc: " + "a " * 2_000_000),
    "aliases of text": ("SPEC_SIZE", "", f"require: [&a {'N and ' * 500}N{', *a' * 9000}]"),
    "definitions": ("DEFINITION_DEPTH", "", constants("C{1}: C{0}", 300)),
}


@pytest.fixture
def refusal(command):
    def check(limit, path="k.yaml"):
        assert f"over the limit of {getattr(limits, limit):,}" in command(f"check {path}", 1)

    return check


@pytest.mark.parametrize("case", CASES)
def test_a_refusal_names_the_limit(case, refusal, tmp_path):
    limit, body, rest = CASES[case]
    write_spec(tmp_path, KERNEL.format(body.replace("else\n", "else ")), rest)
    refusal(limit)


def test_tokens_are_counted_as_the_parser_finds_them(monkeypatch):
    text = "const a = 1.5e-3 ** -b[0x1F, ...] // 2  # one comment\nfn f(s) { s <<= 'a b' != 'c' }"
    count = sum(not token.isspace() or token == "\n" for token in parsing.tokens(text))
    monkeypatch.setattr(limits, "FILE_TOKENS", count)
    load_tile_text(text)
    with refused("limit", "<text>:2:31"):
        load_tile_text(text + "\n")


@pytest.fixture
def steps(monkeypatch):
    """Lists the steps taken, under a limit and a forecast that are a hundredth of the real ones."""
    taken, step = [], budget.LimitedBuilder.step
    monkeypatch.setattr(limits, "LOWERING_STEPS", 2000)
    monkeypatch.setattr(budget, "_STEPS_BEFORE_FORECAST", 100)
    monkeypatch.setattr(budget.LimitedBuilder, "step", lambda b, n=1: (taken.append(n), step(b, n)))
    return taken


@pytest.mark.parametrize(
    "body",
    [
        "for i in static_range(500) { v += i }",
        "for i in static_range(100) { for j in static_range(8) { v += j } }",
        "const t = (1,) * 3000\nfor i in static_range(100) { const u = t + (i,) }",
    ],
)
def test_a_loop_that_is_bound_for_the_limit_is_refused_early_and_once(
    body, steps, refusal, tmp_path
):
    write_spec(tmp_path, KERNEL.format(body), LAUNCH)
    refusal("LOWERING_STEPS")
    assert sum(steps) < 300


@pytest.mark.parametrize(
    "body",
    [
        "for i in static_range(28) { for j in static_range(i, 28) { v += j } }",
        "for i in static_range(100) { if i == 0 { for j in static_range(200) { v += j } } }",
        "for i in static_range(64) { if i < 4 { for j in static_range(70) { v += j } } }",
        "for i in static_range(10**9) { if i == 200 { break }\nv += i }",
        "for i in static_range(10**9) { break }\nfor j in static_range(300) { v += j }",
    ],
)
def test_loops_that_end_below_the_limit_are_not(body, steps, command, tmp_path):
    write_spec(tmp_path, KERNEL.format(body), LAUNCH)
    command("check k.yaml --target interpreter")
    assert sum(steps) > 1000


def test_what_doubles_at_each_level_is_computed_once(command, tmp_path):
    doubling = "const C0 = 1\n" + chain("const C{1} = C{0} + C{0} - 1", 40)
    nested = "(0 <= " * 40 + "1" + " <= 1)" * 40
    write_spec(tmp_path, doubling + KERNEL.format("v += C40"), f"{LAUNCH}require: {nested}")
    command("check k.yaml")


def test_a_power_that_no_float_holds(command, tmp_path):
    write_spec(tmp_path, KERNEL.format("v += 10.0 ** 400"), LAUNCH)
    assert "`**`: the result is too large for a float" in command("check k.yaml", 1)


def test_constants_in_a_circle(command, tmp_path):
    write_spec(tmp_path, "const A = C\nconst C = A + 1\n" + KERNEL.format("v += A"), LAUNCH)
    assert "`A` is defined in a circle\n --> k.tile:2:11" in command("check k.yaml", 1)


def test_a_file_is_read_once_however_often_it_is_imported():
    texts, asked = {"k.tile": 'import "a.tile"\n' * 3, "a.tile": "const A = 1"}, []
    load_tile_file("k.tile", read=lambda path, _: asked.append(path) or Source(path, texts[path]))
    assert asked == ["k.tile", "a.tile"]


def test_recursion_that_branches(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECURSIVE_CALLS", 100)
    fibonacci = "fn f(n) { if n < 2 { return n }\nreturn f(n - 1) + f(n - 2) }\n"
    write_spec(tmp_path, fibonacci + KERNEL.format("v += f(50)"), LAUNCH)
    refusal("RECURSIVE_CALLS")


def test_chains_of_files_and_calls(refusal, tmp_path):
    endless = "fn f(a) { return f(a) }\n"
    write_spec(tmp_path, endless + KERNEL.format("v = f(v)"), LAUNCH)
    refusal("CALL_DEPTH")
    write_spec(tmp_path, KERNEL.format(""), LAUNCH)
    for number in range(40):
        (tmp_path / f"{number}.tile").write_text(f'import "{number + 1}.tile"')
        (tmp_path / f"{number}.yaml").write_text(f"{HEAD}{LAUNCH}backward: {number + 1}.yaml")
    refusal("IMPORT_DEPTH", "0.tile")
    refusal("IMPORT_DEPTH", "0.yaml")


def test_combinations(refusal, command, tmp_path):
    kernel = KERNEL.format("").replace("x:", chain("_x{0}: T{0}[],", 20) + "x:")
    write_spec(tmp_path, kernel, f"{LAUNCH}types:\n{chain('  T{}: [f32, i32]', 20)}")
    refusal("TYPE_COMBINATIONS")
    kernel = KERNEL.format("").replace("x:", chain("const _C{} = 1,", 20) + "x:")
    space = chain("      _C{}: [1, 2]", 20)
    write_spec(tmp_path, kernel, f"{LAUNCH}  tune:\n    key: N\n    space:\n{space}")
    assert f"over the limit of {limits.TUNING_CANDIDATES:,}" in command("tune k.yaml", 1)


def test_the_page_states_the_real_limits():
    text = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    page = text.partition("## Compile time")
    stated = re.findall(r"\| ([\d,]+) \|$", page[0], re.MULTILINE)
    real = [value for value in vars(limits).values() if isinstance(value, int)]
    real += [MAX_GRID, parser.MAX_DEPTH, parser.MAX_RANK, parser.MAX_LANES]
    assert sorted(stated) == sorted(f"{value:,}" for value in real)
