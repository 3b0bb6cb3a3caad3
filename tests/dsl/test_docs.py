"""Runs the examples of every page, in order, in an empty folder.

A block whose first line is a comment with a file's name is saved as that file. Other Python blocks
are run. In a console block each `$` line is run, and must print the lines after it, where `...` is
any text. It must fail if they show a failure. Output, editors' settings and `sh` blocks, which
install or take long, are not run. What any command names must exist, also in running text.
"""

import importlib.util
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

import tilery
from support.specs import COPY, write_spec
from tilery.cli import app

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]
NOT_RUN = ("text", "sh", "lua")
#: The kind of block that another test runs, by page.
RUN_ELSEWHERE = {
    "docs/gallery.md": "tile",  # Below.
    "docs/guides/editors.md": "ipython",  # test_notebook.py
    "docs/internals/ir.md": "",  # compiler/ir/test_text.py
    "docs/reference/declared.md": "tile",  # declared/test_language.py
    "docs/reference/language.md": "tile",  # frontend/test_reference.py
}


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


def name_of(kernel):
    return re.search(r"^kernel (\w+)", kernel, re.M)[1]


def check_session(session, command):
    for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M):
        program, _, words = line.partition(" ")
        if program == "tilery":
            printed = command(words, int("WRONG" in shown or "error[" in shown))
        elif program == "cc" and not shutil.which(program):
            pytest.skip("needs a C compiler")
        elif program == "python":
            given = [str(ROOT / x) if x.startswith("tests/") else x for x in shlex.split(words)]
            printed = subprocess.check_output([sys.executable, *given], text=True)
        else:
            printed = subprocess.check_output(shlex.split(line), text=True)
        for expected in shown.splitlines():
            pattern = ".*".join(map(re.escape, expected.split("...")))
            assert re.search(f"^{pattern}$", printed, re.M), printed


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """Lets a page import what it has written, and forgets that afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield
    written = {path.stem for path in tmp_path.iterdir()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in written and str(tmp_path) in repr(module):
            del sys.modules[name]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_examples(page, command, importable, monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    assert blocks_of(page)
    names = {}
    for language, code in blocks_of(page):
        if file := re.match(r"(?:#|//|;) ([\w-]+\.\w+)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            # Kernels are compiled from their source, which has to be in a file.
            (path := Path(f"example_{len(names)}_{len(code)}.py").resolve()).write_text(
                code, "utf-8"
            )
            exec(compile(code, path, "exec"), names)
        elif language == "console":
            check_session(code, command)
        elif language != RUN_ELSEWHERE.get(page):
            assert language in NOT_RUN, f"this example is neither saved nor run:\n{code}"


@pytest.mark.parametrize("page", PAGES)
def test_no_tilery_command_is_left_unrun(page):
    for language, code in blocks_of(page):
        if language in NOT_RUN:
            assert not re.search(r"^(\$ )?tilery ", code, re.M), f"make it a console block:\n{code}"


def commands_in(page, program):
    """The words after `program`, wherever it starts a line of a block or a span of code."""
    blocks = "".join(code for _, code in blocks_of(page))
    text = re.sub(r"^```.*?^```", "", (ROOT / page).read_text("utf-8"), flags=re.M | re.S)
    lines = [*blocks.splitlines(), *re.findall(r"`([^`]+)`", text)]
    found = (re.match(rf"(?:\$ )?{program}\s+([^#]+)", line) for line in lines)
    return [match[1].split() for match in found if match]


def test_commands_have_the_options_that_the_manual_gives():
    known = typer.main.get_command(app).commands
    used = [words for page in PAGES for words in commands_in(page, "tilery")]
    assert used
    for name, *words in used:
        if name != "COMMAND":
            options = {flag for parameter in known[name].params for flag in parameter.opts}
            assert {word for word in words if word.startswith("-")} <= options, name


def test_the_scripts_and_make_targets_of_the_manual_exist():
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text("utf-8"), re.M)[1].split()
    made = {words[0] for page in PAGES for words in commands_in(page, "make")}
    assert made and made <= set(targets)
    for page in PAGES:
        for first, *rest in commands_in(page, "(?:python|pytest)"):
            if first == "-m":
                assert importlib.util.find_spec(rest[0]), f"{page} runs {rest[0]}"
            elif "/" in first:
                assert (ROOT / first).exists(), f"{page} runs {first}"


def test_help_describes_each_command_in_full(command):
    listed = " ".join(command("--help").split())
    for each in typer.main.get_command(app).commands.values():
        assert each.help in listed


def test_what_make_run_runs(command):
    specs = re.findall(r"bin/tilery run (\S+)", (ROOT / "Makefile").read_text("utf-8"))
    assert specs
    for spec in specs:
        assert "matches the reference" in command(f"run {shlex.quote(str(ROOT / spec))}")


def test_the_recipe_for_ci(command, tmp_path):
    (tmp_path / "kernels").mkdir()
    rest = "types: {T: [f32]}\nlaunch: {grid: [M, cdiv(N, BLOCK)], constants: {BLOCK: 128}}"
    write_spec(tmp_path / "kernels", COPY.lstrip(), rest)
    command("bindgen kernels -o ops")
    [recipe] = [code for _, code in blocks_of("docs/guides/checking.md") if "runs-on" in code]
    lines = [step.get("run", "") for step in yaml.safe_load(recipe)["jobs"]["kernels"]["steps"]]
    lines = [line.removeprefix("tilery ") for line in lines if line.startswith("tilery ")]
    assert len(lines) == 4
    for line in lines:
        command(line)


def test_links_lead_to_files_and_headings():
    for page in (ROOT / name for name in [*PAGES, "CHANGELOG.md"]):
        text = re.sub(r"^```.*?^```|`[^`\n]*`", "x", page.read_text("utf-8"), flags=re.M | re.S)
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(([\w./-]+)", (ROOT / "README.md").read_text("utf-8"))
    assert set(PAGES) - set(linked) == {"README.md"}


def test_the_generated_parts_are_current():
    refreshed = runpy.run_path(str(ROOT / "tools" / "manual.py"))["refreshed"]
    for page in (ROOT / name for name in PAGES):
        assert page.read_text("utf-8") == refreshed(page), "run `python tools/manual.py`"


def test_every_setting_is_listed():
    surface = (ROOT / "tests/compatibility/surface.txt").read_text("utf-8")
    listed = re.findall(r"`(\w+)", (ROOT / "docs/reference/runtime.md").read_text("utf-8"))
    settings = set(re.findall(r"^environment:(TILERY_\w+)", surface, re.M))
    assert settings and settings <= set(listed)


@pytest.mark.parametrize("code", [code for _, code in blocks_of("docs/gallery.md")], ids=name_of)
def test_a_kernel_of_the_gallery_is_complete_and_right(code):
    from benchmarks.declared import ROWS

    row = ROWS[name_of(code)]
    arguments = row.arguments(small=True)
    results = row.results(getattr(tilery.loads(code), row.name), arguments)
    assert row.fault(results, row.expected(arguments)) is None
