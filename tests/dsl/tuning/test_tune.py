"""`tilery tune`, with a clock that the tests set."""

import json

import numpy as np
import pytest

import tilery
from support.specs import refused, write_spec
from tilery.plan.tuned import model_of
from tilery.specfile.origins import Embedded, Origin
from tilery.specfile.reader import load_spec
from tilery.tuning import search

#: `seen` stays within any tolerance, and tells which BLOCK ran.
KERNEL = """
kernel k(x: f32[N], out y: f32[N], out seen: f64[], const BLOCK) {
    i = program_id(0) * BLOCK + arange(BLOCK)
    y[i] = x[i] + 1
    seen[] = 1 + f64(BLOCK) / 2**60 * 256
}
"""
TEST = "test: {cases: [{N: 100}]}\n"
LAUNCH = """
launch:
  grid: cdiv(N, BLOCK)
  constants: {BLOCK: 8}
  tune: {key: next_power_of_2(N), space: {BLOCK: [4, 16, 32, 64]}}
"""
HEURISTIC = "launch: {heuristic: {kind: pointwise, blocks: {BLOCK: N}}}\n"


def block_in(seen):
    return round((seen - 1) * 2**52)


def block_for(size, path="k.yaml", **settings):
    return block_in(tilery.load(path)(np.zeros(size, np.float32), **settings)[1][()])


@pytest.fixture(autouse=True)
def timed_blocks(monkeypatch):
    """Makes a BLOCK of 32 the fastest. Lists those that were timed, in order."""
    blocks = []

    def best_time(prepare, seconds):
        outputs = prepare()()
        blocks.append(block_in(outputs["seen"][()]))
        return 1 + abs(np.log2(blocks[-1] / 32))

    monkeypatch.setattr(search, "best_time", best_time)
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    return blocks


@pytest.fixture
def saved(tmp_path):
    return tmp_path / f"k.{model_of('cpu')}.tuned.json"


def test_calls_use_the_winner_for_their_key(command, tmp_path, saved):
    write_spec(tmp_path, KERNEL, LAUNCH + TEST)
    assert block_for(100) == 8
    text = command("tune k.yaml")
    assert "tried    4 of 4" in text
    assert "BLOCK=32" in text
    assert saved.name in text
    assert [block_for(100), block_for(128), block_for(129)] == [32, 32, 8]
    assert block_for(100, BLOCK=4) == 4


def test_another_run_adds_to_the_file(command, tmp_path, saved):
    write_spec(tmp_path, KERNEL, LAUNCH + TEST)
    for line in ("", "N=500", "N=101"):
        command(f"tune k.yaml {line}")
    sizes = [entry["sizes"]["N"] for entry in json.loads(saved.read_text())["entries"]]
    assert sizes == [101, 500]


@pytest.mark.parametrize(
    ("right", "wrong", "code"),
    [
        ("x[i] + 1", "x[i] + 1 + (BLOCK == 32)", "wrong-result"),
        ("y[i] =", "y[i, mask=BLOCK != 32] =", "unwritten-output"),
    ],
)
def test_a_fast_candidate_with_other_results_is_rejected(command, tmp_path, right, wrong, code):
    write_spec(tmp_path, KERNEL.replace(right, wrong), LAUNCH + TEST)
    assert f"rejected 1 for {code}, such as BLOCK=32" in command("tune k.yaml")
    assert block_for(100) in (16, 64)


def test_a_candidate_that_does_not_compile_is_rejected(command, tmp_path):
    write_spec(tmp_path, KERNEL, LAUNCH.replace("[4,", "[2**40,") + TEST)
    assert "rejected 1" in command("tune k.yaml")
    assert block_for(100) == 32


def test_conditions_prune_the_space(command, tmp_path, timed_blocks):
    write_spec(tmp_path, KERNEL, "require: BLOCK < 32" + LAUNCH + TEST)
    assert "tried    2 of 2" in command("tune k.yaml")
    assert set(timed_blocks) == {4, 8, 16}


def test_a_spent_budget_stops_the_search(command, tmp_path):
    write_spec(tmp_path, KERNEL, LAUNCH + TEST)
    assert "tried    1 of 4" in command("tune k.yaml --budget 0")


def test_settings_that_gain_nothing_are_not_kept(command, tmp_path, saved):
    write_spec(tmp_path, KERNEL, LAUNCH.replace("BLOCK: 8", "BLOCK: 32") + TEST)
    assert "best     the spec's own settings" in command("tune k.yaml")
    assert json.loads(saved.read_text())["entries"][0]["settings"] == {}


def test_a_heuristic_offers_candidates_that_suit_the_sizes(command, tmp_path, timed_blocks):
    write_spec(tmp_path, KERNEL, HEURISTIC + TEST)
    own = block_for(100)
    command("tune k.yaml")
    assert timed_blocks[:5] == [own, 128, 64, 32, 16]
    assert [block_for(100), block_for(200)] == [32, own]


def test_a_changed_space_or_another_device_retires_the_winner(command, tmp_path, saved):
    write_spec(tmp_path, KERNEL, LAUNCH + TEST)
    command("tune k.yaml")
    write_spec(tmp_path, KERNEL, LAUNCH.replace("32, ", "") + TEST)
    assert block_for(100) == 8
    write_spec(tmp_path, KERNEL, LAUNCH + TEST)
    saved.rename(tmp_path / "k.cpu-other.tuned.json")
    assert block_for(100) == 8


def test_bindings_hold_the_winners(command, tmp_path):
    write_spec(tmp_path, KERNEL, LAUNCH + TEST)
    command("tune k.yaml")
    load_spec("k.yaml", recording := Origin(tmp_path))
    op = tilery.Op(load_spec("k.yaml", Embedded(recording.texts)))
    assert block_in(op(np.zeros(100, np.float32))[1][()]) == 32


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('{"version": 1, "entries": [', "tuning-damaged"),
        ('{"version": 1, "entries": [{"step": 0}]}', "tuning-damaged"),
        ("[]", "tuning-damaged"),
        ('{"version": 2}', "tuning-version"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_kept(command, tmp_path, saved, text, code):
    path = write_spec(tmp_path, KERNEL, LAUNCH + TEST)
    saved.write_text(text)
    with refused(code, saved.name):
        tilery.load(path)
    command("tune k.yaml", 1)
    assert saved.read_text() == text


def test_mistakes(command, tmp_path, saved):
    write_spec(tmp_path, KERNEL, LAUNCH + TEST)
    assert "`BLOCK` is being tuned" in command("tune k.yaml BLOCK=4", 2)
    (tmp_path / "r.py").write_text("def f(x): return x, 1.0")
    write_spec(tmp_path, KERNEL, LAUNCH + "test: {reference: 'r.py:f', cases: [{N: 9}]}")
    assert "none of the 5 settings" in command("tune k.yaml", 1)
    write_spec(tmp_path, KERNEL, "launch: {grid: 1, constants: {BLOCK: 8}}")
    assert "nothing-to-tune" in command("tune k.yaml", 1)
    assert not saved.exists()
