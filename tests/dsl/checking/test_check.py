import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from support.specs import COPY, HEAD, write_spec
from tilery.specfile.library import library_specs

TYPES = "types: {T: [f32, i32]}\n"
LAUNCH = "launch: {grid: [M, cdiv(N, BLOCK)], constants: {BLOCK: 16}}\n"
WITH_TYPO = TYPES + LAUNCH.replace("N, BLOCK", "N, BLOK")


def findings(command, words="."):
    text = command(f"check {words} --format json", 1)
    return json.JSONDecoder().raw_decode(text)[0]["findings"]


def places(command, words="."):
    found = findings(command, words)
    return [f"{f['file']}:{f['line']}:{f['column']} {f['code']}" for f in found]


def test_a_sound_spec_has_no_findings(command, tmp_path):
    write_spec(tmp_path, COPY, TYPES + LAUNCH)
    assert command("check .") == "0 findings in 1 spec and 1 .tile file; 2 claims proved\n"


def test_a_misspelt_name_is_not_also_called_unused(command):
    body = "axis row < N\n y[rov] = x[rov] * factr"
    Path("k.tile").write_text(
        f"kernel k(x: f32[N], factor: f32, by: i32, out y: f32[N]) {{\n{body}\n}}"
    )
    unused = [found["message"] for found in findings(command) if found["code"] != "unknown-name"]
    assert unused == ["nothing uses the parameter `by`"]


def test_every_finding_is_reported_in_order(command, tmp_path):
    kernels = COPY + "kernel other(x: f32[N], out y: f32[N], a: f32) { y[0] = x[0] + bb }\n"
    write_spec(tmp_path, kernels, "tipes: {T: [f32, f33]}\nrequire: n > 0\n" + LAUNCH)
    assert places(command) == [
        "k.tile:6:40 unused-parameter",
        "k.tile:6:64 unknown-name",
        "k.yaml:4:1 spec-unknown-key",
        "k.yaml:4:18 spec-value",
        "k.yaml:5:10 unknown-name",
    ]
    hints = [found["help"] for found in findings(command)[2:]]
    assert hints == ["did you mean `types`?", "did you mean `f32`?", "did you mean `N`?"]


@pytest.mark.parametrize(
    ("old", "new", "more", "code"),
    [
        ("] = x[", "] = ~x[", "", "bad-type"),
        ("    y[program_id(0), cols] =", "    v =", "", "unwritten-output"),
        ("    y[", "    x[", "", "read-only"),
        ("const BLOCK", "const BLOCK, a: f32 = 1", "", "unused-parameter"),
        ("x: T[M, N]", "x: T[M, N], _bias: T[B|1, N]", "", "lone-broadcast"),
        ("", "", "require: N == 17", "spec-needs-case"),
        ("", "", "require: N > 5\ntest: {cases: {N: 5}}", "requirement"),
        ("", "", "test: {reference: absent.py:f}", "spec-reference"),
    ],
)
def test_each_kind_of_mistake(command, tmp_path, old, new, more, code):
    write_spec(tmp_path, COPY.replace(old, new), TYPES + LAUNCH + more)
    assert [found["code"] for found in findings(command)] == [code]


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ("{grid: M}", "`launch.constants`"),
        ("{grid: M / 2, constants: {BLOCK: 8}}", "`cdiv`"),
        ("{grid: M, gpu: {num_warps: 4}}", "did you mean `cuda`"),
        ("{grid: M}\nrequire: N % 2 = 0", "`==`"),
    ],
)
def test_common_slips_in_a_launch_get_their_mend(command, tmp_path, launch, words):
    write_spec(tmp_path, COPY, f"{TYPES}launch: {launch}")
    assert words in findings(command)[0]["help"]


def test_every_combination_of_types_is_compiled(command, tmp_path):
    kernel = "kernel k(x: T[], out y: U[]) {\n static_assert(T != i8 or U != f16)\n y[] = x[] }"
    rest = "types: {T: [f32, i8], U: [f32, f16]}\nlaunch: {grid: 1}\n"
    write_spec(tmp_path, kernel, rest)
    [found] = findings(command)
    assert "T = i8, U = f16" in found["help"]
    write_spec(tmp_path, kernel, rest + "require: T == f32 or U == f32")
    command("check .")


def test_a_call_without_its_optional_arrays_is_compiled(command, tmp_path):
    kernel = "kernel k(x: f32[] = none, out y: f32[]) { y[] = x[] }"
    write_spec(tmp_path, kernel, "launch: {grid: 1}")
    [found] = findings(command)
    assert "x = None" in found["help"]


def test_the_reference_is_read_but_not_run(command, tmp_path):
    Path("r.py").write_text("open('ran', 'w')\ndef copy(x): return x\n")
    write_spec(tmp_path, COPY, TYPES + LAUNCH + "test: {reference: r.py:cpy}")
    assert findings(command)[0]["help"] == "did you mean `copy`?"
    assert not Path("ran").exists()


def test_what_a_kernel_prints_stays_out_of_the_report(command, tmp_path):
    write_spec(tmp_path, "kernel k(out y: f32[]) { static_print(17) }", "launch: {grid: 1}")
    assert [found["code"] for found in findings(command)] == ["unwritten-output"]


def test_a_grid_that_misses_part_of_an_output_is_reported_whatever_the_cases(command, tmp_path):
    rounds_down = TYPES + LAUNCH.replace("cdiv(N, BLOCK)", "N // BLOCK")
    for size in (32, 33):
        write_spec(tmp_path, COPY, rounds_down + f"test: {{cases: [{{M: 2, N: {size}}}]}}")
        (found,) = findings(command)
        assert found["code"] == "unwritten-output" and "with M = 1, N = 1" in found["message"]
    write_spec(tmp_path, COPY, rounds_down + "require: N % 16 == 0\ntest: {cases: [{M: 2, N: 32}]}")
    command("check .")


def test_other_tools_files_are_passed_over_unless_named(command, tmp_path):
    write_spec(tmp_path, COPY, TYPES + LAUNCH)
    Path("compose.yml").write_text("version: 3\nname: web\nservices: {a: {source: x}}\n")
    Path("template.yaml").write_text("source: {{ .Values.x }}\n- [")
    Path("binary.yaml").write_bytes(bytes(range(256)))
    Path(".venv").mkdir()
    Path(".venv/a.tile").write_text("nonsense")
    assert "in 1 spec and 1 .tile file" in command("check .")
    assert findings(command, "compose.yml")
    Path("broken.yaml").write_text(HEAD + "launch: [")
    assert places(command) == ["broken.yaml:4:10 yaml-syntax"]


def test_github_annotations_keep_names_as_text(command, tmp_path):
    (folder := tmp_path / "a,b: 100%").mkdir()
    write_spec(folder, COPY, WITH_TYPO)
    [line, _] = command("check . --format github", 1).splitlines()
    assert line.startswith("::error file=a%2Cb%3A 100%25/k.yaml,line=5,col=28,endColumn=32,")
    assert line.endswith("%0Ahelp: did you mean `BLOCK`?")


def test_sarif(command, tmp_path):
    (folder := tmp_path / "my kernels").mkdir()
    write_spec(folder, COPY, WITH_TYPO)
    [run] = json.JSONDecoder().raw_decode(command("check . --format sarif", 1))[0]["runs"]
    [result] = run["results"]
    assert run["tool"]["driver"]["rules"] == [{"id": result["ruleId"]}]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20kernels/k.yaml"},
        "region": {"startLine": 5, "startColumn": 28, "endColumn": 32},
    }


def test_sarif_keeps_braces_as_text(command, tmp_path):
    (tmp_path / "k.tile").write_text("kernel k(out y: f32[]) {\n y[] = 1\n")
    [found] = json.JSONDecoder().raw_decode(command("check . --format json", 1))[0]["findings"]
    [run] = json.JSONDecoder().raw_decode(command("check . --format sarif", 1))[0]["runs"]
    assert {"{", "}"} & set(found["message"])
    assert run["results"][0]["message"]["text"].format().startswith(found["message"])


@pytest.mark.parametrize(
    ("line", "words"),
    [(".", "no spec or .tile file"), ("absent.yaml", "neither a file"), ("add -t gpu", "gpu")],
)
def test_wrong_usage(command, line, words):
    assert words in command(f"check {line}", 2)


def test_a_stock_validator_accepts_the_library(command):
    schema = json.loads(command("schema"))
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for path in library_specs().values():
        validator.validate(yaml.safe_load(path.read_text(encoding="utf-8")))


def test_the_pre_commit_hooks_run(command, tmp_path):
    write_spec(tmp_path, COPY.lstrip(), TYPES + LAUNCH)
    Path("other.yaml").write_text("a: 1\n")
    command("bindgen . -o ops")
    hooks = yaml.safe_load((Path(__file__).parents[3] / ".pre-commit-hooks.yaml").read_text())
    for status in (0, 1):
        for hook in hooks:
            files = [p.name for p in Path().iterdir() if re.search(hook["files"], p.name)]
            words = hook.get("args", [".", "-o", "ops"] * ("bindgen" in hook["id"]))
            words = [*words, *files * hook.get("pass_filenames", True)]
            command(" ".join([hook["entry"].removeprefix("tilery "), *words]), status)
        Path("k.tile").write_text("kernel k(")


def test_other_kernels_are_checked_without_a_second_parse(command, tmp_path, monkeypatch):
    write_spec(tmp_path, COPY + "kernel other(out y: f32[N]) { y[0] = bb }\n", TYPES + LAUNCH)
    monkeypatch.delattr("tilery.tools.checking.checker.load_tile_file")
    assert places(command) == ["k.tile:6:38 unknown-name"]


def test_an_unknown_claim_fails_only_under_strict(command, tmp_path):
    kernel = "kernel k(at: i32[N], out y: f32[N]) {\n y[at[program_id(0)]] = 1\n}"
    write_spec(tmp_path, kernel, "launch: {grid: N}")
    assert command("check .").endswith("; 1 claim proved, 1 unknown\n")
    written, race, _ = sorted(command("check . --verbose").splitlines(), reverse=True)
    assert race == "k: proved that no two programs of `k` race"
    assert written.startswith("k: unknown whether every element of `y` is written: an index")
    assert places(command, ". --strict") == ["k.tile:2:2 unproved"]


def test_only_checking_imports_the_solver():
    code = "import sys, tilery, tilery.cli, tilery.ops; sys.exit('z3' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_checking_bf16_spares_the_slow_import_of_ml_dtypes():
    script = "import sys, atexit, tilery.cli\n"
    script += "atexit.register(lambda: print('ml_dtypes' in sys.modules))\n"
    script += "tilery.cli.main(['check', 'gelu'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("False\n")
