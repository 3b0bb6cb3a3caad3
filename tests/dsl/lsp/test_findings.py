import json
import os
import random
import signal
import sys
from pathlib import Path

import pytest
from lsprotocol import types as lsp

from support.editor import CURSOR, Editor
from tilery.specfile.library import library_specs

SHIFT = """kernel shift(inout y: f32[N], const BLOCK) {
    i = program_id(0) * BLOCK + arange(BLOCK)
    y[i] = y[i + 1]
}
"""
SPEC = """version: 1
name: shift
source: shift.tile
launch: {grid: "cdiv(N, BLOCK)", constants: {BLOCK: 8}}
"""
SUM = """kernel total(x: T[M, N], out y: T[M]) {
    axis m < M, n < N
    y[m] = sum(x[m, n], n)
}
"""


def brief(diagnostics):
    return sorted((each.range.start.line + 1, each.code) for each in diagnostics)


def test_findings_follow_the_unsaved_text(editor):
    (editor.folder / "k.tile").write_text(SUM)
    (found,) = editor.type("k.tile", SUM.replace("sum(", "summ(")).wait("k.tile")
    assert (found.code, found.severity) == ("unknown-name", lsp.DiagnosticSeverity.Error)
    assert found.range == lsp.Range(lsp.Position(2, 11), lsp.Position(2, 15))
    assert "did you mean `sum`?" in found.message
    assert brief(editor.type("k.tile", SUM.replace(", n)", ", m)")).wait("k.tile")) == [
        (3, "unreduced-axis")
    ]
    assert editor.type("k.tile", SUM).wait("k.tile", in_full=True) == []


def test_several_syntax_errors_show_at_once(editor):
    text = SUM.replace("m < M", "m M").replace("], n)", "] n)") + "fn f( {\n}\n"
    assert brief(editor.type("k.tile", text).wait("k.tile")) == [(n, "syntax") for n in (2, 3, 5)]
    text = "source: k.tile\nname: a: b\ntypes: {T: [f32]}\nparams: {x: T[N]}\n"
    found = editor.type("k.yaml", text).wait("k.yaml")
    assert brief(found) == [(2, "yaml-syntax"), (4, "yaml-syntax")]


@pytest.mark.parametrize(
    ("kernels", "spec"),
    [
        (SHIFT, SPEC),
        (SHIFT, SPEC.replace("cdiv(N, BLOCK)", "cdiv(N, BLOK)") + "typs: 3\n"),
        (SHIFT.replace("inout", "out").replace("y[i + 1]", "1"), SPEC.replace("cdiv", "min")),
        (
            SHIFT.replace("f32", "T").replace("y[i + 1]", "exp(y[i])"),
            SPEC + "types: {T: [f32, i8]}",
        ),
        (SUM.replace("total", "shift").replace("n < N", "n < N, k < 2"), SPEC.split("launch")[0]),
    ],
)
def test_the_findings_are_those_of_check(editor, command, capsys, kernels, spec):
    editor.type("shift.tile", kernels).type("shift.yaml", spec)
    for name in ("shift.yaml", "shift.tile"):
        editor.wait(name, in_full=True)
    shown = {
        (name, each.range.start.line + 1, each.range.start.character + 1, each.code)
        for name in ("shift.tile", "shift.yaml")
        for each in editor.diagnostics(name)
    }
    Path("shift.tile").write_text(kernels)
    Path("shift.yaml").write_text(spec)
    report, _ = json.JSONDecoder().raw_decode(command("check . --format json", 1))
    assert shown == {(f["file"], f["line"], f["column"], f["code"]) for f in report["findings"]}


def test_a_slow_finding_follows_and_stays_while_its_line_does(editor):
    (editor.folder / "shift.yaml").write_text(SPEC)
    assert brief(editor.type("shift.tile", SHIFT).wait("shift.tile", in_full=True)) == [(3, "race")]
    assert editor.log[0].endswith("quickly")
    assert brief(editor.type("shift.tile", f"# Two\n\n{SHIFT}").wait("shift.tile")) == [(5, "race")]
    assert editor.type("shift.tile", SHIFT.replace("i + 1", "i")).wait("shift.tile") == []


def test_an_edit_reaches_the_files_that_import_it(editor):
    (editor.folder / "lib.tile").write_text("fn f(v) { return v }\n")
    text = 'import "lib.tile"\n' + SUM.replace("x[m, n]", "f(x[m, n])")
    assert editor.type("k.tile", text).wait("k.tile", in_full=True) == []
    editor.type("lib.tile", "\nfn f(v) { return v[0] }\n")
    (at_call,) = editor.wait("k.tile")
    assert at_call.range.start.line == 3
    assert at_call.related_information[0].location.uri == editor.uri("lib.tile")
    assert brief(editor.diagnostics("lib.tile")) == [(2, at_call.code)]
    editor.close("lib.tile")
    assert editor.wait("k.tile", in_full=True) == editor.diagnostics("lib.tile") == []

    (editor.folder / "lib.tile").unlink()
    editor.log.clear()
    event = lsp.FileEvent(editor.uri("lib.tile"), lsp.FileChangeType.Deleted)
    editor.client.workspace_did_change_watched_files(lsp.DidChangeWatchedFilesParams([event]))
    assert brief(editor.wait("k.tile")) == [(1, "unreadable-file")]


def test_another_tool_s_yaml_is_left_alone(editor):
    editor.type("ci.yaml", f"on: [push\njobs:\n{CURSOR}")
    assert editor.wait("ci.yaml", in_full=True) == []
    assert editor.completions() == {}


def test_a_document_that_is_no_file_yet(editor):
    name = "untitled:Untitled-1"
    assert brief(editor.type(name, SUM.replace("sum", "smu")).wait(name)) == [(3, "unknown-name")]


@pytest.mark.parametrize(("encoding", "column"), [("utf-8", 24), ("utf-16", 21), ("utf-32", 20)])
def test_columns_count_as_the_editor_asks(tmp_path, encoding, column):
    editor = Editor(tmp_path, encoding=encoding)
    (found,) = editor.type("k.tile", '# \f\u2028\r\nconst é = ("😀", 1), $\r\n').wait("k.tile")
    assert found.range.start == lsp.Position(1, column)
    assert editor.quit() == (0, "")


def test_options_are_those_of_check(tmp_path):
    editor = Editor(tmp_path, ["--strict", "--target", "cuda:sm_90"])
    editor.type("shift.tile", SHIFT.replace("y[i] = y[i + 1]", "y[i32(y[i])] = 1"))
    editor.type("shift.yaml", SPEC.replace("8}", "8}, num_warps: 4"))
    editor.wait("shift.yaml", in_full=True)
    assert "unproved" in [each.code for each in editor.wait("shift.tile", in_full=True)]
    editor.type("shift.yaml", SPEC.replace("8}", "8}, cuda: {num_warps: N // 0}"))
    assert "cuda:sm_90" in editor.wait("shift.yaml", in_full=True)[0].message
    assert editor.quit() == (0, "")


def test_no_python_of_the_user_s_runs(tmp_path):
    telltale = "open(__file__ + '.ran', 'w')\ndef shift(y): ...\n"
    for name in ("source.py", "reference.py", "numpy.py", "lark.py"):
        (tmp_path / name).write_text(telltale)
    (tmp_path / "shift.tile").write_text(SHIFT.replace("i + 1", "i"))
    python = SPEC.replace("shift.tile", "source.py") + "params: {y: 'inout f32[N]'}\n"
    (tmp_path / "python.yaml").write_text(python)
    editor = Editor(tmp_path)
    editor.type("python.yaml", python.replace("name: s", f"name: s{CURSOR}"))
    (note,) = editor.wait("python.yaml", in_full=True)
    assert (note.code, note.severity) == ("not-run", lsp.DiagnosticSeverity.Information)
    assert editor.definition() == ("source.py", 2, 5)
    tests = f"test:\n  reference: reference.py:sh{CURSOR}ift\n  inputs: reference:shift\n"
    editor.type("shift.yaml", f"{SPEC}backward: python.yaml\n{tests}").wait(
        "shift.yaml", in_full=True
    )
    assert "def shift(y)" in editor.hover()
    assert editor.type("shift.yaml", SPEC + tests).wait("shift.yaml", in_full=True) == []
    assert editor.quit() == (0, "")
    assert not list(tmp_path.glob("*.ran"))


def test_what_a_kernel_prints_stays_out_of_the_protocol(editor):
    text = SHIFT.replace("    y[i] =", '    static_print("Content-Length: 9\\n\\n")\n    y[i] =')
    assert editor.type("k.tile", text).wait("k.tile", in_full=True) == []


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_an_import_that_would_never_end_is_refused(editor):
    os.mkfifo(editor.folder / "pipe.tile")
    editor.type("k.tile", f'import "pipe.tile"\nconst C = {CURSOR}inf')
    assert brief(editor.wait("k.tile")) == [(1, "unreadable-file")]
    assert "exp" in editor.completions()


def test_a_long_check_holds_up_neither_requests_nor_the_next_text(editor):
    loops = "for a in static_range(999) {\nfor b in static_range(999) {\ny[a] += b\n}\n}"
    slow = "".join(f"kernel k{n}(inout y: f32[N]) {{\n{loops}\n}}\n" for n in range(200))
    assert "exp" in editor.type("slow.tile", f"{slow}const C = {CURSOR}inf").completions()
    assert editor.type("k.tile", SUM).wait("k.tile") == []
    assert editor.type("slow.tile", SUM).wait("slow.tile") == []


@pytest.mark.skipif(sys.platform != "linux", reason="finds the server's children in /proc")
def test_a_check_that_crashes_is_reported_and_the_next_one_works(tmp_path):
    editor = Editor(tmp_path)
    editor.type("k.tile", SUM).wait("k.tile", in_full=True)
    pid = editor.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    for child in children:
        os.kill(int(child), signal.SIGSTOP)
    assert "sum" in editor.type("k.tile", SUM.replace("sum", f"{CURSOR}sum")).completions()
    for _ in range(3):  # By these answers, the job has been sent.
        editor.definition()
    for child in children:
        os.kill(int(child), signal.SIGKILL)
    (note,) = editor.wait("k.tile")
    assert (note.code, note.severity) == ("not-checked", lsp.DiagnosticSeverity.Warning)
    assert editor.type("k.tile", SUM).wait("k.tile", in_full=True) == []
    assert editor.quit()[0] == 0


ODD_TEXTS = [
    *(
        '"\\' * 20_000,
        "source: k.tile\n" + "a: b: c\n" * 5000,
        "source: k.tile\nx: " + "{a: " * 9000,
    ),
    *("", "\n", "\0", "\ufeff", "\ud800", "}", "'", "#", ".", "é" * 5000, "(" * 5000, "{\n" * 5000),
    *("kernel k(" * 999, "fn f() {\n" * 999, "fn f() {\n" + "$\n" * 999, "fn f() { a" + ".a" * 999),
    *('import "\0"', 'import ""', 'import "k.tile"', 'import "."', 'import "' + "a/" * 5000 + '"'),
    *("source: k.tile\n" + rest for rest in ("- " * 999, "a: &a [*a]", "params:\n x: \n y: [")),
    *(
        "source: \0.tile",
        "source: ''\nlaunch:",
        "source: k.tile\nsteps: {kernel: }",
        "a " * 300_000,
    ),
]


def ask_everything(editor, name, text):
    editor.type(name, text)
    for request in (editor.hover, editor.completions, editor.signature, editor.definition):
        request()  # An error in the server is raised here.
    editor.formatting()
    assert "not-checked" not in [each.code for each in editor.wait(name)], text


@pytest.mark.parametrize("name", ["k.tile", "k.yaml"])
def test_odd_texts(editor, name):
    for text in ODD_TEXTS:
        ask_everything(editor, name, text + CURSOR)
        ask_everything(editor, name, text[:9] + CURSOR + text[9:])


def test_files_that_are_being_typed(editor):
    rng, library = random.Random(0), library_specs()["add"].parent
    editor.folder = library
    for path in rng.sample(sorted([*library.glob("*.tile"), *library.glob("*.yaml")]), 40):
        text = path.read_text("utf-8")
        at = rng.randrange(len(text))
        rest = rng.choice(["", text[at:], text[at + 5 :], text[text.index("\n", at) :]])
        ask_everything(editor, path.name, text[:at] + rng.choice(["", *"([{.,:"]) + CURSOR + rest)
        editor.close()
