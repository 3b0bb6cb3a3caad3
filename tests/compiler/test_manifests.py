"""Saved code may have been edited, and its manifest with it."""

import json

import pytest

import tilery
from support.lowered import stage
from support.specs import refused
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest

SOUND = {
    "version": 1,
    "entry": "k",
    "parameters": ["*f32", "i32"],
    "threads": 32,
    "shared_bytes": 0,
    "cluster": 1,
    "assertions": [{"message": "m", "span": [["k.tile", None, 7, 1, 1]]}],
    "prints": [{"prefix": "p", "hex": False, "tiles": [["float32", [8], 16, [4]]]}],
    "line_bytes": [48],
    "tensor_maps": [{"base": 0, "sizes": [64, "1"], "strides": ["1"], "box": [8, 8]}],
    "sources": {"k.tile": {"7": "text"}},
}


def read(text):
    return Manifest.from_ptx(f"// tilery-manifest {text}\n")


def damaged(value):
    """Copies in each of which one part, at any depth, is of the wrong kind."""
    yield 1.5
    if isinstance(value, dict):
        yield from ({**value, key: bad} for key in value for bad in damaged(value[key]))
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from ([*value[:place], bad, *value[place + 1 :]] for bad in damaged(item))


def test_every_part_must_have_its_type():
    assert read(json.dumps(SOUND)).report_bytes
    for manifest in damaged({key: value for key, value in SOUND.items() if key != "version"}):
        with refused("ptx-manifest"):
            read(json.dumps({"version": 1, **manifest} if manifest != 1.5 else manifest))


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"*f32"', '"*f3"', "parameters"),
        ('"cluster": 1', '"cluster": 0', "cluster"),
        ('"shared_bytes": 0', '"shared_bytes": -1', "shared_bytes"),
        ("null, 7", "null, 70000000000", "assertions"),
        ('"message"', '"massage"', "assertions"),
        ('"float32"', '"object"', "prints"),
        ("[4]", "[4, 4]", "prints"),
        ("[48]", "[47]", "line_bytes"),
        ("[48]", "[]", "line_bytes"),
        ('"base": 0', '"base": 1', "tensor_maps"),
        ('["1"]', '["2"]', "tensor_maps"),
        ("[8, 8]", "[8]", "tensor_maps"),
    ],
)
def test_the_parts_must_agree(old, new, field):
    with refused("ptx-manifest", f"`{field}`"):
        read(json.dumps(SOUND).replace(old, new))


def test_the_manifest_of_code_for_the_cpu(tmp_path):
    path = tmp_path / "k.ll"
    path.write_text(stage("llvm", 'assert n > 0, "m"', target="cpu").replace("message", "massage"))
    with refused("bad-stage", "`assertions`"):
        tilery.compile(path, "cpu")[(1,)]()
