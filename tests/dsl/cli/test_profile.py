import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from benchmarks.profiles import KERNELS
from numpy.testing import assert_allclose

from support.specs import write_spec
from tilery.profiling.measuring import measure
from tilery.profiling.report import Report, scaled
from tilery.runtime.op import Op
from tilery.specfile.reader import load_spec
from tilery_compiler.backend.profiles import Note
from tilery_compiler.backend.target import target_named
from tilery_compiler.diagnostics import Diagnostic
from tilery_compiler.targets.cpu.profiling import sampler
from tilery_compiler.targets.nvidia.profiling import resident_blocks

DECLARED = """kernel lookup(ids: i32[N], table: f32[V], out y: f32[N]) {
    axis i < N
    v = table[ids[i]]
    y[i] = sqrt(v) * v
}
"""


def measured(spec, arrays):
    return measure(spec, arrays, {}, target_named("cpu").profiler(), 0)


@pytest.fixture
def unsampled(monkeypatch):
    """As on a system that has no sampler, where no note is left out."""
    monkeypatch.setattr(sampler, "SIGNALS", None)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_slow_line_gets_a_note_whose_edit_removes_it(kernel, tmp_path, rng, unsampled):
    slow, edited = (kernel.load(tmp_path, edited=flag) for flag in (False, True))
    arrays = kernel.inputs(rng, 100)

    def lines_with_the_note(spec):
        notes = (note for _, note in Report(measured(spec, arrays)).notes)
        return [
            (n.span.source.line(n.span.line), n.message) for n in notes if n.code == kernel.note
        ]

    assert any(kernel.guilty in line for line, _ in lines_with_the_note(slow))
    if kernel.note == "atomic":
        assert measured(edited, arrays).kernels[0].work.accessed.total() < 1.01 * arrays["x"].nbytes
    else:
        assert not lines_with_the_note(edited)
    assert_allclose(Op(edited)(**arrays), Op(slow)(**arrays), rtol=1e-4)


def test_a_declared_kernel_shows_the_users_lines(command, unsampled):
    Path("k.tile").write_text(DECLARED)
    text = command("profile k.tile N=1000 V=50 --seconds 0")
    assert "lines have no shares: sampling needs Linux or macOS" in text
    assert re.search(r"arithmetic +[\d.]+ kop at .*% of the .*op/s of f32", text)
    assert re.search(r"\n +2(\.\d+)? k +4 k +4 \|     y\[i\] = sqrt\(v\) \* v\n", text)
    assert re.search(r"note\[gather\]: .* loaded values\n --> k.tile:3:9\n", text)
    assert "program_id" not in text


def test_shares_follow_samples_within_a_launch_and_time_between_launches(tmp_path, unsampled):
    (path := tmp_path / "k.tile").write_text(DECLARED)
    arrays = {"ids": np.zeros(100, np.int32), "table": np.ones(5, np.float32)}
    found = measured(load_spec(path, kernel="lookup"), arrays)
    found.kernels.extend(measured(load_spec(path, kernel="lookup"), arrays).kernels)
    for kernel, seconds, samples in zip(found.kernels, (3e-6, 1e-6), (30, 500), strict=True):
        code, kernel.seconds = kernel.reading.code, seconds
        gather = kernel.reading.notes[0].finding.span
        on_line = [n for n, line in enumerate(code) if line.span == gather]
        root = next(n for n, line in enumerate(code) if "sqrt" in line.text)
        place = on_line[0] if samples == 30 else root
        code[place] = code[place]._replace(weight=samples)
    found.kernels[1].reading.notes.append(Note(Diagnostic("spill", "few", gather), weight=1))
    report = Report(found)
    shares = {place.line: line.share for place, line in report.lines.items()}
    assert shares == pytest.approx({1: 0, 2: 0, 3: 0.75, 4: 0.25, 5: 0})
    assert (pytest.approx(0.75), "gather") in [(share, note.code) for share, note in report.notes]
    assert report.hidden_notes == 1


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_spill_in_a_declared_kernel_names_the_tuner(is_declared, tmp_path, unsampled):
    (path := tmp_path / "k.tile").write_text(DECLARED)
    arrays = {"ids": np.zeros(100, np.int32), "table": np.ones(5, np.float32)}
    found = measured(load_spec(path, kernel="lookup"), arrays)
    (kernel,) = found.kernels
    kernel.schedule *= is_declared
    kernel.reading.notes.append(Note(Diagnostic("spill", "many", help="try smaller tiles")))
    (hint,) = (note.help for _, note in Report(found).notes if note.code == "spill")
    assert ("`tilery tune`" in hint) == is_declared


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [
        ([100], "1 program cannot keep 2 threads busy"),
        ([10, 10, 1000, 10], "one program does 97%"),
        ([100, 90, 100, 110], None),
    ],
)
def test_idle_threads(lengths, cause, tmp_path):
    kernel = """kernel k(lengths: i64[M], out y: f32[M]) {
        total = 1.0
        for _ in range(lengths[program_id(0)]) { total = sqrt(total + 1) }
        y[program_id(0)] = total
    }"""
    write_spec(tmp_path, kernel, "launch: {grid: [M]}")
    found = measured(load_spec(tmp_path / "k.yaml"), {"lengths": np.int64(lengths)})
    found.kernels[0].seconds = 1.0
    found = found._replace(threads=2)
    notes = [note.message for _, note in Report(found).notes if note.code == "idle-threads"]
    assert [note[: len(cause)] for note in notes] == ([cause] if cause else [])


def test_each_call_starts_from_the_same_inputs_and_leaves_the_callers_alone(tmp_path):
    kernel = """kernel k(inout x: f32[N]) {
        assert x[0] == 0
        x[0] = 1
    }"""
    write_spec(tmp_path, kernel, "launch: {grid: [1]}")
    measured(load_spec(tmp_path / "k.yaml"), {"x": (x := np.zeros(1, np.float32))})
    assert x == 0


def test_an_op_with_steps_and_helpers(command):
    text = command("profile layer_norm_backward M=40 N=50 --seconds 0")
    assert len(re.findall(r"launch +\w+: .* programs?, \d+% of the time", text)) > 1


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(("target", "code"), [("cpu", "Machine code"), ("sim:sm_80", "PTX")])
def test_the_page_is_whole_and_keeps_users_text_as_text(command, target, code):
    line = '    y[i] = sqrt(v) * v  # </td></script><img src=x onerror=alert(1)> &amp; "é"'
    name = "a&amp;b'.tile"
    source = DECLARED.replace("    y[i] = sqrt(v) * v", line).replace("< N", "< N # \x1b[2J")
    Path(name).write_text(source, "utf-8")
    text = command(f'profile "{name}" N=300 V=50 --seconds 0 --html p.html -t {target}')
    page = Page(Path("p.html").read_text("utf-8"))
    assert {line, name, "Source", "Schedule", code} <= set(page.texts)
    assert any("program_id" in each for each in page.texts)
    assert page.tags.count("script") == 1
    assert ("svg" in page.tags) == (target == "cpu")
    assert "img" not in page.tags
    assert not page.attributes & {"src", "href", "onerror"}
    assert "\x1b" not in text + "".join(page.texts)


@pytest.mark.parametrize("target", ["sim:sm_80", "cuda:sm_90"])
def test_a_gpu_is_profiled_in_the_simulator(command, tmp_path, target):
    kernel = """kernel k(x: f32[M, N], out y: f32[M]) {
        i = arange(128)
        v = x[i, 0]
        y[i] = v
    }"""
    write_spec(tmp_path, kernel, "launch: {grid: [1]}")
    text = command(f"profile k.yaml M=128 N=64 -t {target}")
    assert text.startswith(f"k on sim:{target[-5:]}")
    assert re.search(r"% +128 +3 \| +v = x\[i, 0\]\n +[\d.]+% +16 +4 \|", text)
    assert re.search(r"\[uncoalesced\]: this load moves 8.0x .*\n --> k.tile:3:13\n", text)
    assert re.search(r"occupancy +(at most )?100%: a multiprocessor holds 16, limited by thr", text)
    assert sum(map(float, re.findall(r"([\d.]+)% .*\|", text))) == pytest.approx(100, abs=0.3)


@pytest.mark.parametrize(
    ("model", "threads", "shared", "registers", "expected"),
    [
        ("sm_80", 128, 0, 32, (16, "threads")),
        ("sm_80", 128, 0, 33, (12, "registers")),
        ("sm_80", 32, 0, None, (32, "the number of blocks")),
        ("sm_86", 32, 0, 16, (16, "the number of blocks")),
        ("sm_90", 256, 100 << 10, 64, (2, "shared memory")),
        ("sm_90", 256, 0, 255, (1, "registers")),
    ],
)
def test_occupancy(model, threads, shared, registers, expected):
    target = target_named(f"sim:{model}")
    assert resident_blocks(target.chip, target.properties, threads, shared, registers) == expected


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("k.tile -t interpreter", 1, "`interpreter` makes no machine code"),
        ("k.tile N=0", 1, "no kernel is launched"),
        ("k.tile --seconds nan", 2, "--seconds must be from 0 to 60"),
        ("k.tile --html k.tile", 2, "would replace the input"),
        ("k.tile -t cpu:OTHER", 1, "this machine cannot run code for"),
    ],
)
def test_refusals(command, line, status, message):
    Path("k.tile").write_text(DECLARED)
    other = "aarch64" if target_named("cpu").machine.is_x86 else "x86-64"
    assert message in command(f"profile {line.replace('OTHER', other)}", status)
    assert Path("k.tile").read_text() == DECLARED


def test_figures_are_scaled():
    amounts = 0, 999, 999_600, 12_345_678
    assert [scaled(n, "B") for n in amounts] == ["0 B", "999 B", "1 MB", "12.3 MB"]
