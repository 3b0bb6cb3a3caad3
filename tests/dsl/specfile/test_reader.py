import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from support.specs import COPY, HEAD, refused, write_spec
from tilery.specfile.library import library_specs
from tilery.specfile.reader import SpecReader, load_spec
from tilery.specfile.schema import schema_text

TYPES = "types: {T: f32}\n"
LAUNCH = "launch: {grid: [M, cdiv(N, BLOCK)], constants: {BLOCK: 8}}\n"
RAW = "kernel k(p: *f32, q: *f32, n: i64) { store(q, load(p)) }"
PARAMS = "params:\n  x: f32[N]\n  y: out f32[N]\nlaunch: {grid: 1}\n"


def test_a_stock_validator_accepts_the_library():
    schema = json.loads(schema_text())
    Draft202012Validator.check_schema(schema)
    for path in library_specs().values():
        Draft202012Validator(schema).validate(yaml.safe_load(path.read_text()))


def test_every_key_is_described():
    def undescribed(schema):
        for key, entry in schema.get("properties", {}).items():
            if "description" not in entry and "not" not in entry:
                yield key
        for entry in schema.values():
            if isinstance(entry, dict):
                yield from undescribed(entry)

    assert list(undescribed(json.loads(schema_text()))) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, line_end):
    path = write_spec(tmp_path, COPY, "")
    text = f"# größe\t尺寸\n{HEAD}doc: naïve\n{TYPES}{LAUNCH}".rstrip()
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    spec = load_spec(path)
    assert spec.doc == "naïve"
    assert [e.text for e in spec.steps[0].launches["cpu"].grid] == ["M", "cdiv(N, BLOCK)"]


def test_a_device_overrides_keys_and_merges_constants(tmp_path):
    rest = """
        types: {T: [f32, float16]}
        launch:
          grid: cdiv(N, WIDE)
          constants: {BLOCK: 8, WIDE: 2 * BLOCK}
          num_warps: 2
          cpu: {grid: [1, 2], constants: {BLOCK: 16}}
          cuda:
            num_warps: 4
            tune: {key: [M], space: {BLOCK: [8, 16], num_warps: [4, 8]}}
    """
    launches = load_spec(write_spec(tmp_path, COPY, rest)).steps[0].launches
    cpu, cuda = launches["cpu"], launches["cuda"]
    assert (repr(cpu.grid), repr(cuda.grid)) == ("(1, 2)", "(cdiv(N, WIDE),)")
    assert repr(cpu.constants) == "{'BLOCK': 16, 'WIDE': 2 * BLOCK}"
    assert repr((cpu.options, cuda.options)) == "({'num_warps': 2}, {'num_warps': 4})"


def test_all_findings_are_reported_and_the_first_is_raised(tmp_path):
    rest = "lanch: {grid: [Q, 1 +]}\ntypes: {T: [f33]}\ntest: {cases: 3}\n"
    path, reader = write_spec(tmp_path, COPY, rest), SpecReader()
    assert reader.read(path) is None
    assert [(e.diagnostic.code, e.diagnostic.span.line) for e in reader.errors] == [
        ("spec-unknown-key", 4),
        ("spec-value", 5),
        ("spec-value", 6),
        ("syntax", 4),
        ("unknown-name", 4),
    ]
    with refused("spec-unknown-key", "k.yaml:4:1", "did you mean `launch`?"):
        load_spec(path)


def launch(more):
    return TYPES + f"launch:\n  grid: M\n  {more}\n"


@pytest.mark.parametrize(
    ("kernel", "rest", "code", "words"),
    [
        (COPY, TYPES, "spec-missing-key", "`launch`"),
        (COPY, LAUNCH, "spec-missing-types", "`T`"),
        (COPY, "types: {T: f32, U: f32}\n" + LAUNCH, "unknown-name", "`U`"),
        (COPY, "types: {T: flaot32}\n" + LAUNCH, "spec-value", "did you mean `float32`"),
        (COPY, TYPES + "launch: {grid: [1, 1, 1, 1]}", "spec-value", "at most 3"),
        (COPY, TYPES + "launch: {grid: [-1]}", "spec-value", "at least 0"),
        (COPY, TYPES + "launch: {grid: [cdiv(N, BLOK)]}", "unknown-name", "k.yaml:5:25"),
        (COPY, TYPES + "launch: {grid: [cdiv(N, 2]}", "syntax", "k.yaml:5"),
        (COPY, TYPES + "launch: {grid: [open(N)]}", "unknown-function", "`open`"),
        (COPY, launch("constants: {BLOK: 8}"), "spec-unused", "did you mean `BLOCK`"),
        (COPY, launch("constants: {BLOCK: relu}"), "unknown-name", "two pairs of quotes"),
        (COPY, launch("constants: {BLOCK=8}"), "spec-unknown-key", "`BLOCK=8`"),
        (COPY, launch("constants: {N: 8}"), "spec-constant", "`N`"),
        (COPY, launch("constants: {BLOCK: A, A: BLOCK}"), "spec-cycle", "BLOCK"),
        (COPY, launch("num_warps: 0"), "spec-value", "at least 1"),
        (COPY, launch("tune: {space: {BLOK: [1]}}"), "unknown-name", "`BLOCK`"),
        (COPY, launch("tune: {key: Q, space: {}}"), "unknown-name", "`Q`"),
        (COPY, TYPES + LAUNCH + "require: Q > 0", "unknown-name", "`Q`"),
        (COPY, TYPES + LAUNCH + "kernel: kk", "unknown-kernel", "did you mean `k`"),
        (COPY, TYPES + LAUNCH + "test: {cases: [{m: 1}]}", "unknown-name", "did you mean `M`"),
        (COPY, TYPES + LAUNCH + "test: {ranges: {y: [0, 1]}}", "unknown-name", "input array"),
        (COPY, TYPES + LAUNCH + "test: {reference: numpy.add}", "spec-value", "module:function"),
        (COPY, TYPES + LAUNCH + "test: {rtol: {f3: 1}}", "spec-unknown-key", "`f32`"),
        (COPY, "steps: [{kernel: k, launch: {grid: 1}}]", "spec-missing-key", "`params`"),
        (COPY, PARAMS + "steps: [{kernel: k, launch: {grid: 1}}]", "spec-conflict", "`launch`"),
        (COPY, PARAMS + "bind: {y: x}", "spec-writes-input", "`x`"),
        (RAW, "launch: {grid: 1}", "spec-raw-pointer", "`params`"),
        (RAW, PARAMS + "bind: {p: x, q: y}", "spec-unbound", "`n`"),
        (RAW, PARAMS + "bind: {p: xx, q: y, n: N}", "unknown-name", "did you mean `x`"),
        (RAW, PARAMS + "bind: {p: 3, q: y, n: N}", "spec-bind", "`p`"),
        (RAW, PARAMS + "bind: {p: x, q: y, n: N, r: 1}", "unknown-name", "`r`"),
        ("kernel k(", LAUNCH, "syntax", "k.tile:1"),
    ],
)
def test_mistakes(tmp_path, kernel, rest, code, words):
    with refused(code, words):
        load_spec(write_spec(tmp_path, kernel, rest))


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("", "spec-value"),
        ("- 1", "spec-value"),
        ("version: 2\nnew: 1", "spec-version"),
        (HEAD.replace("k.tile", "absent.tile") + LAUNCH, "unreadable-file"),
        (HEAD.replace("k.tile", "k.py") + LAUNCH, "unreadable-file"),
    ],
)
def test_files_that_are_no_spec_of_ours(tmp_path, text, code):
    (tmp_path / "k.yaml").write_text(text)
    with refused(code, "k.yaml:"):
        load_spec(tmp_path / "k.yaml")
